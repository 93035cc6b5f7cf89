/*
 * Keeps translated blocks in a file, for every QEMU that meets the same code
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TCG_STORE_H
#define TCG_STORE_H

/* From the linker: where the program begins, and where its code ends */
extern const char __executable_start[], etext[];

/*
 * The file's size is its capacity, and all zeros is empty.  If @check, a block
 * that it has is translated all the same, and QEMU aborts if the two differ.
 */
bool tb_store_open(const char *path, bool check, Error **errp);

/*
 * Nothing is kept or taken until the target has given all that its translator
 * reads of a CPU, besides the block's flags.  That must not change later.
 */
void tb_store_describe(const void *cpu_model, size_t size);

/*
 * Fills in a block that has only its flags, and places its code and its search
 * data.  Returns the size of the two, or 0 if it has to be translated.
 */
size_t tb_store_take(CPUState *cpu, TranslationBlock *tb, uint64_t pc,
                     const uint8_t *guest_code);

/* After a translation, while the jumps are unlinked */
void tb_store_put(const TranslationBlock *tb, const uint8_t *guest_code,
                  size_t size);

/* The 32 bits at @place lead to @target, which is outside the block. */
void tb_store_note_branch(const void *place, const void *target);

/* The block that is being translated holds an address of this process. */
void tb_store_refuse(void);

/* Where a buffer of this size is within 32 bits of QEMU's own code, or NULL */
void *tb_store_buffer_hint(size_t size);

#endif
