/*
 * As much of QMP as the adversary's commands need
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qmp.h"

#define MAX_MESSAGE (2 << 20)
#define GREETING "{\"QMP\": {\"version\": {\"qemu\": {\"major\": 0, " \
    "\"minor\": 0, \"micro\": 0}, \"package\": \"dmagate-nic\"}, " \
    "\"capabilities\": []}}"
#define ALPHABET "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz" \
    "0123456789+/"

Port control = { .connected = control_greet };
static json_tokener *tokener;
static size_t parsed;  /* of the message that is arriving */
static bool skipping;  /* the rest of the line, after an error */

static bool is_base64(const char *text, size_t length)
{
    size_t letters = strspn(text, ALPHABET);
    size_t padding = strspn(text + letters, "=");

    return letters + padding == length && padding <= 2 && length % 4 == 0;
}

static bool suits(const Parameter *parameter, json_object *value)
{
    switch (parameter->type) {
    case TEXT:
        return json_object_is_type(value, json_type_string);
    case BASE64:
        return json_object_is_type(value, json_type_string) &&
               is_base64(json_object_get_string(value),
                         json_object_get_string_len(value));
    case NUMBER:
        return json_object_is_type(value, json_type_int) &&
               json_object_get_int64(value) >= 0 &&
               json_object_get_uint64(value) <= parameter->max;
    default:
        return true;
    }
}

static void check_arguments(Request *request, const Command *command)
{
    int known = 0;

    for (const Parameter *each = command->parameters; each->name; each++) {
        json_object *value;

        if (json_object_object_get_ex(request->arguments, each->name, &value)) {
            known++;
            if (!suits(each, value)) {
                refuse(request, "Parameter '%s' has a bad value", each->name);
            }
        } else if (!each->optional) {
            refuse(request, "Parameter '%s' is missing", each->name);
        }
    }
    if (request->arguments &&
        json_object_object_length(request->arguments) != known) {
        refuse(request, "%s was given an unknown parameter", command->name);
    }
}

static void execute(Request *request, json_object *message)
{
    json_object *name = json_object_object_get(message, "execute");
    const Command *command = commands;

    request->arguments = json_object_object_get(message, "arguments");
    if (!json_object_is_type(name, json_type_string) ||
        (request->arguments &&
         !json_object_is_type(request->arguments, json_type_object))) {
        refuse(request, "Expected a string 'execute' and an object 'arguments'");
        return;
    }
    while (command->name &&
           !g_str_equal(command->name, json_object_get_string(name))) {
        command++;
    }
    if (!command->name) {
        refuse(request, "There is no such command");
        return;
    }
    check_arguments(request, command);
    if (!request->error) {
        command->run(request);
    }
}

static void send_line(const char *text)
{
    g_byte_array_append(control.out, (const uint8_t *)text, strlen(text));
    g_byte_array_append(control.out, (const uint8_t *)"\r\n", 2);
}

/* Answers a message, or else tells why there is none. */
static void answer(json_object *message, const char *problem)
{
    Request request = { .answer = json_object_new_object() };
    json_object *reply = json_object_new_object(), *error, *id;

    if (problem) {
        refuse(&request, "JSON parse error, %s", problem);
    } else {
        execute(&request, message);
    }
    if (request.error) {
        error = json_object_new_object();
        json_object_object_add(error, "class",
                               json_object_new_string("GenericError"));
        json_object_object_add(error, "desc",
                               json_object_new_string(request.error));
        json_object_object_add(reply, "error", error);
    } else {
        json_object_object_add(reply, "return", json_object_get(request.answer));
    }
    if (json_object_object_get_ex(message, "id", &id)) {
        json_object_object_add(reply, "id", json_object_get(id));
    }
    send_line(json_object_to_json_string_ext(reply,
                                             JSON_C_TO_STRING_NOSLASHESCAPE));
    json_object_put(reply);
    json_object_put(request.answer);
    g_free(request.error);
}

static void start_over(void)
{
    json_tokener_reset(tokener);
    parsed = 0;
}

void control_greet(void)
{
    tokener = tokener ?: json_tokener_new();
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT |
                                    JSON_TOKENER_ALLOW_TRAILING_CHARS |
                                    JSON_TOKENER_VALIDATE_UTF8);
    start_over();
    skipping = false;
    send_line(GREETING);
}

/* Returns how many of the bytes it has used.  A message ends with its line. */
static size_t parse(const char *text, size_t length)
{
    const char *newline = memchr(text, '\n', length), *problem = NULL;
    size_t line = newline ? (size_t)(newline - text) : length;
    json_object *message = NULL;
    enum json_tokener_error state;

    if (skipping) {
        skipping = !newline;
        return line + !!newline;
    }
    if (!parsed && g_ascii_isspace(*text)) {
        return 1;
    }

    if (!parsed && *text != '{') {
        problem = "expected an object";
    } else {
        message = json_tokener_parse_ex(tokener, text, line);
        state = json_tokener_get_error(tokener);
        parsed += line;
        if (state == json_tokener_success) {
            line = json_tokener_get_parse_end(tokener);
        } else if (state != json_tokener_continue) {
            problem = json_tokener_error_desc(state);
        } else if (newline || parsed > MAX_MESSAGE) {
            problem = newline ? "the line ends early" : "more than 2 MiB";
        } else {
            return line;
        }
    }
    answer(message, problem);
    json_object_put(message);
    start_over();
    skipping = problem;
    return line;
}

/* A client that does not read its answers is made to wait. */
void control_work(void)
{
    size_t used = 0;

    while (used < control.in->len && control.out->len < MAX_MESSAGE) {
        used += parse((char *)control.in->data + used, control.in->len - used);
    }
    g_byte_array_remove_range(control.in, 0, used);
}
