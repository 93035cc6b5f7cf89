shared_module('count', files('count.c', 'shared.c'), dependencies: plugins_deps)
shared_module('audit', files('audit.c', 'reach.c', 'callers.c', 'events.c',
                             'shared.c'),
              dependencies: plugins_deps)
