/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef DMAGATE_LOANS_H
#define DMAGATE_LOANS_H

struct device;

int loans_init(void);
void loans_set_device(struct device *tested);

#endif
