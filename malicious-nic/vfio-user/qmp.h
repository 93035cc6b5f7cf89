/*
 * As much of QMP as the adversary's commands need
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef QMP_H
#define QMP_H

#include <json.h>

#include "nic.h"

#define MAX_PARAMETERS 5

typedef struct Request {
    json_object *arguments; /* checked against the command's parameters */
    json_object *answer;
    char *error;
} Request;

typedef struct Parameter {
    const char *name;
    enum { ANYTHING, TEXT, BASE64, NUMBER } type;
    uint64_t max;
    bool optional;
} Parameter;

typedef struct Command {
    const char *name;
    void (*run)(Request *request);
    Parameter parameters[MAX_PARAMETERS + 1];
} Command;

/* request.c: a command's arguments and answer */

bool has(Request *request, const char *name);
uint64_t number(Request *request, const char *name);
GBytes *bytes(Request *request, const char *name);

void put_number(json_object *object, const char *name, uint64_t value);
void put_bool(json_object *object, const char *name, bool value);
void refuse(Request *request, const char *format, ...) G_GNUC_PRINTF(2, 3);

/* commands.c: what qmp.c can run */

extern const Command commands[];

#endif
