system_ss.add(when: 'CONFIG_PCI', if_true: files(
  'adversary.c',
  'breaches.c',
  'calls.c',
  'clock.c',
  'conventions.c',
  'coverage.c',
  'ledger.c',
  'loans.c',
  'observer.c',
  'race.c',
  'reach.c',
  'rules.c',
))
