/*
 * Reads a command's arguments, and fills in its answer
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qmp.h"

bool has(Request *request, const char *name)
{
    return json_object_object_get_ex(request->arguments, name, NULL);
}

uint64_t number(Request *request, const char *name)
{
    return json_object_get_uint64(
        json_object_object_get(request->arguments, name));
}

GBytes *bytes(Request *request, const char *name)
{
    json_object *text = json_object_object_get(request->arguments, name);
    gsize size;
    guchar *data = g_base64_decode(json_object_get_string(text), &size);

    return g_bytes_new_take(data, size);
}

void put_number(json_object *object, const char *name, uint64_t value)
{
    json_object_object_add(object, name, json_object_new_uint64(value));
}

void put_bool(json_object *object, const char *name, bool value)
{
    json_object_object_add(object, name, json_object_new_boolean(value));
}

void refuse(Request *request, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    request->error = request->error ?: g_strdup_vprintf(format, arguments);
    va_end(arguments);
}
