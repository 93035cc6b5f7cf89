project('dmagate-nic', 'c',
        default_options: ['buildtype=debugoptimized', 'warning_level=2', 'werror=true', 'c_std=gnu11'])

# The harness links QEMU's copy into subprojects/.
vfio_user = subproject('libvfio-user', default_options: ['default_library=static', 'werror=false', 'debug-logs=disabled'])

executable('dmagate-nic',
           files('commands.c', 'dma.c', 'faults.c', 'main.c', 'net.c', 'pci.c', 'port.c', 'qmp.c', 'registers.c',
                 'request.c', 'virtqueue.c'),
           c_args: ['-D_GNU_SOURCE', '-Wno-unused-parameter', '-Wno-missing-field-initializers'],
           dependencies: [vfio_user.get_variable('libvfio_user_dep'),
                          dependency('glib-2.0'),
                          dependency('json-c', version: '>=0.14')])
