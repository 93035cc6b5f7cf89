"""Plants a cost in the running kernel's map path, so that no kernel has to be built for it."""

import struct

CALLER, CALLEE = "dma_map_page_attrs", "iommu_dma_map_page"
UNUSED = "kernel_power_off"  # its code makes room for the loop


def branch(opcode: int, at: int, to: int) -> bytes:
    return struct.pack("<Bi", opcode, to - at - 5)


def plant(guest, instructions: float) -> None:
    """Each mapping of a page takes so many more instructions."""
    found = {symbol.label: symbol for symbol in guest.stops.symbols.all}
    caller, callee, room = found[CALLER], found[CALLEE].start, found[UNUSED].start
    # mov $rounds, %eax; 1: dec %eax; jnz 1b; jmp callee
    loop = struct.pack("<BI", 0xB8, round(instructions / 2) - 1) + b"\xff\xc8\x75\xfc"
    debugger = guest.machine.debugger
    debugger.interrupt()
    code = debugger.read(caller.start, caller.end - caller.start)
    [(at, opcode)] = [
        (at, opcode)
        for at, opcode in enumerate(code, caller.start)
        if opcode in (0xE8, 0xE9) and code.startswith(branch(opcode, at, callee), at - caller.start)
    ]
    for address, data in ((room, loop + branch(0xE9, room + len(loop), callee)), (at, branch(opcode, at, room))):
        assert debugger._ask(f"M{address:x},{len(data):x}:{data.hex()}") == "OK"
    debugger.resume()
