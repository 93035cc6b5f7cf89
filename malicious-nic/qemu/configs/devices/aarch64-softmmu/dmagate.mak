# The devices of dmagate's minimal QEMU for arm64. The machine brings its SMMUv3.
include ../dmagate-pci.mak

CONFIG_ARM_VIRT=y
