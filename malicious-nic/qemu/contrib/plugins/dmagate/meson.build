shared_module('count', files('count.c', 'iotlb.c', 'llc.c', 'shared.c'),
              dependencies: plugins_deps)
shared_module('audit', files('audit.c', 'reach.c', 'callers.c', 'events.c',
                             'shared.c'),
              dependencies: plugins_deps)
