project(
  'shardwise', 'c', 'cython',
  meson_version: '>=1.3',
  default_options: ['c_std=gnu11', 'buildtype=release', 'b_ndebug=if-release'],
)

py = import('python').find_installation(pure: false)
cc = meson.get_compiler('c')
assert(host_machine.endian() == 'little', 'shardwise needs a little-endian machine')

numpy = run_command(py, '-c', 'import numpy; print(numpy.get_include())', check: true).stdout().strip()

if get_option('system_codecs')
  zlib = dependency('zlib-ng', 'zlib')
  codecs = declare_dependency(
    compile_args: ['-DSW_SYSTEM_CODECS'] + (zlib.name() == 'zlib-ng' ? ['-DSW_ZLIB_NG'] : []),
    dependencies: [
      dependency('blosc2', version: '>=2.17'),
      dependency('liblz4', version: '>=1.9.4'),
      dependency('libzstd', version: '>=1.5.4'),
      zlib,
    ],
  )
else
  # C-Blosc2's static library, from its wheel, also holds zstd, LZ4 and zlib-ng.
  find = 'import importlib.util, sys; print(importlib.util.find_spec(sys.argv[1]).submodule_search_locations[0])'
  blosc2 = run_command(py, '-c', find, 'blosc2', check: true).stdout().strip()
  codecs = cc.find_library('blosc2', dirs: [blosc2 / 'lib', blosc2 / 'lib64'], static: true)
endif

kernel = 'src/shardwise/kernel'
settings = {
  'c_args': ['-I' + numpy, '-DNPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION', '-D_FILE_OFFSET_BITS=64'],
  'cython_args': ['-I', meson.current_source_dir() / 'src', '-X', 'autotestdict=False'],
  'include_directories': include_directories(kernel),
  'link_args': cc.get_supported_link_arguments('-Wl,--exclude-libs,ALL'),
  'subdir': 'shardwise/kernel',
  'install': true,
}

sources = [kernel / '_chunks.pyx']
foreach name : [
  'blosc', 'boxes', 'bytes', 'codec', 'content', 'file_facts', 'index', 'index_cache', 'pieces',
  'points', 'pool', 'requests', 'scratch', 'shard_file', 'shard_reader', 'shard_writer', 'streams',
  'transfer',
]
  sources += kernel / 'c' / name + '.c'
endforeach
py.extension_module('_chunks', sources, dependencies: [codecs, dependency('threads')], kwargs: settings)
py.extension_module('_files', kernel / '_files.pyx', kwargs: settings)

# Nothing reads floating-point exception flags. Saying so lets the compiler vectorise the loops
# that skip NaN, and changes no result.
py.extension_module(
  '_reduce',
  [kernel / '_reduce.pyx', kernel / 'c/reduce.c', kernel / 'c/means.c'],
  kwargs: settings + {'c_args': settings['c_args'] + ['-fno-trapping-math', '-ffp-contract=off']},
)
py.extension_module('_runs', kernel / '_runs.pyx', kwargs: settings)

install_subdir(
  'src/shardwise',
  install_dir: py.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_directories: ['kernel/c', 'kernel/chunks'],
  exclude_files: ['kernel/_c.pxd', 'kernel/_chunks.pyx', 'kernel/_files.pxd', 'kernel/_files.pyx', 'kernel/_reduce.pyx', 'kernel/_runs.pyx'],
)
