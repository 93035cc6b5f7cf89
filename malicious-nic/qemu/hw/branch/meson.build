system_ss.add(when: 'CONFIG_PCI', if_true: files(
  'bounds.c',
  'branch.c',
  'buffers.c',
  'compare.c',
  'solo.c',
  'values.c',
))
