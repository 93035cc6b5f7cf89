// SPDX-License-Identifier: GPL-2.0-only
/*
 * CONFIG_DAMN_DEBUG: catch every access to a received byte that is not sealed.
 *
 * Receive chunks are not present in the direct map.  All of memory is mapped a
 * second time, for those who come through damn_read_once().  Anyone else
 * faults.  That is reported, and the page is then theirs until its chunk is
 * used again.
 */
#include <linux/damn.h>
#include <linux/io.h>
#include <linux/ioport.h>
#include <linux/memblock.h>
#include <linux/set_memory.h>
#include <linux/vmalloc.h>

#include <asm/extable.h>
#include <asm/tlbflush.h>
#include <asm/trapnr.h>

static void *second_map __ro_after_init;
static unsigned long guarded_pfns __ro_after_init;

static bool is_guardable(const void *address)
{
	return (unsigned long)address - PAGE_OFFSET < PFN_PHYS(guarded_pfns);
}

static int prepare_range(unsigned long pfn, unsigned long pages, void *unused)
{
	unsigned long start = (unsigned long)second_map + PFN_PHYS(pfn);

	/* Splitting a large page could not be done where chunks are made. */
	return set_memory_4k((unsigned long)pfn_to_kaddr(pfn), pages) ?:
	       vmap_page_range(start, start + PFN_PHYS(pages), PFN_PHYS(pfn), PAGE_KERNEL);
}

int __init damn_guard_init(void)
{
	struct vm_struct *area = get_vm_area(PFN_PHYS(max_pfn), VM_IOREMAP);
	int err = -ENOMEM;

	if (area) {
		second_map = area->addr;
		err = walk_system_ram_range(0, max_pfn, NULL, prepare_range);
	}
	if (!WARN(err, "DAMN: cannot guard receive buffers: %d\n", err))
		guarded_pfns = max_pfn;
	return err;
}

void *damn_read_once(const void *address)
{
	if (is_guardable(address) && damn_is_exposed(virt_to_page(address)))
		return second_map + __pa(address);
	return (void *)address;
}
EXPORT_SYMBOL_GPL(damn_read_once);

/* Any context may call this, so no other CPU is told.  One may briefly miss an access. */
void damn_guard(void *start, size_t size, bool on)
{
	unsigned long address, end = (unsigned long)start + size;
	unsigned int level;

	if (!is_guardable(start + size - 1))
		return;

	guard(preempt)();
	for (address = (unsigned long)start; address < end; address += PAGE_SIZE) {
		pte_t *pte = lookup_address(address, &level);
		pteval_t old;

		if (WARN_ON_ONCE(!pte || level != PG_LEVEL_4K))
			return;
		old = pte_val(ptep_get(pte));
		if (on != !!(old & _PAGE_PRESENT))
			continue;
		set_pte(pte, __pte(flip_protnone_guard(old, old ^ _PAGE_PRESENT, PTE_PFN_MASK)));
		flush_tlb_one_kernel(address);
	}
}

bool damn_handle_fault(unsigned long address, struct pt_regs *regs)
{
	void *page = (void *)(address & PAGE_MASK);

	if (!is_guardable(page) || !virt_addr_valid(page) || !damn_is_exposed(virt_to_page(page)))
		return false;

	/* load_unaligned_zeropad() may run into the page from the one before, and uses none of it. */
	if (ex_get_fixup_type(regs->ip) == EX_TYPE_ZEROPAD &&
	    fixup_exception(regs, X86_TRAP_PF, 0, address))
		return true;

	damn_guard(page, PAGE_SIZE, false);
	damn_count_unsealed(virt_to_page(page));
	pr_err_ratelimited("DAMN: unsealed access by %pS\n", (void *)regs->ip);
	WARN_ONCE(1, "DAMN: the device can still write what is being accessed\n");
	return true;
}
