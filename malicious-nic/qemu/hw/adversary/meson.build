system_ss.add(when: 'CONFIG_PCI', if_true: files(
  'adversary.c',
  'calls.c',
  'clock.c',
  'loans.c',
  'observer.c',
  'race.c',
  'reach.c',
))
