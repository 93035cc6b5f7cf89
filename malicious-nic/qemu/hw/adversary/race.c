/*
 * A rewrite that the adversary repeats while the guest runs
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/base64.h"
#include "qemu/timer.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-adversary.h"
#include "adversary.h"

struct Race {
    QEMUTimer *timer;
    uint32_t period;
    hwaddr addr;
    uint64_t physical;
    uint8_t *data;
    size_t len;
    AdversaryRace outcome;
};

static void race_free(Race *race)
{
    timer_free(race->timer);
    g_free(race->data);
    g_free(race);
}

static void race_schedule(Race *race)
{
    timer_mod(race->timer,
              qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) + race->period);
}

static void race_tick(void *opaque)
{
    Adversary *adv = opaque;
    Race *race = adv->race;
    bool only_cached = false;
    uint64_t physical;

    race->outcome.turns++;

    /* The address now belongs to another buffer, which is not the target. */
    if (observer_resolve(adv, race->addr, &physical, &only_cached) &&
        (physical != race->physical ||
         observer_was_invalidated(adv, race->addr))) {
        return;
    }

    adv->has_lied = true;
    if (adversary_write(adv, race->addr, race->data, race->len)) {
        race->outcome.writes++;
        race->outcome.cached += only_cached;
        race_schedule(race);
    }
}

void race_notice(Adversary *adv, hwaddr addr, hwaddr len)
{
    Race *race = adv->race;

    if (race && !race->outcome.started && race->addr - addr < len &&
        observer_resolve(adv, race->addr, &race->physical, NULL)) {
        race->outcome.started = true;
        race_schedule(race);
    }
}

void qmp_adversary_race(const char *device, uint64_t address, const char *data,
                        uint32_t period, Error **errp)
{
    Adversary *adv = adversary_find(device, errp);
    Race *race;

    if (!adv) {
        return;
    }

    race = g_new0(Race, 1);
    race->timer = timer_new_ns(QEMU_CLOCK_VIRTUAL, race_tick, adv);
    race->period = period;
    race->addr = address;
    race->data = qbase64_decode(data, -1, &race->len, errp);
    if (!race->data) {
        race_free(race);
        return;
    }

    g_clear_pointer(&adv->race, race_free);
    adv->race = race;
}

AdversaryRace *qmp_adversary_race_end(const char *device, Error **errp)
{
    Adversary *adv = adversary_find(device, errp);
    AdversaryRace *outcome;

    if (!adv) {
        return NULL;
    }
    if (!adv->race) {
        error_setg(errp, "'%s' runs no race", device);
        return NULL;
    }

    outcome = g_memdup2(&adv->race->outcome, sizeof(*outcome));
    g_clear_pointer(&adv->race, race_free);
    return outcome;
}
