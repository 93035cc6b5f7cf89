# The devices of dmagate's minimal QEMU for x86-64.
include ../dmagate-pci.mak

CONFIG_Q35=y
CONFIG_SERIAL_ISA=y
CONFIG_HPET=y
CONFIG_VTD=y
CONFIG_AMD_IOMMU=y
