project(
  'slrfast',
  'c',
  version: '0.3.0',
  meson_version: '>=1.13',
  default_options: ['buildtype=release', 'c_std=c11', 'b_ndebug=if-release'],
)

fs = import('fs')
py = import('python').find_installation(pure: false)
cc = meson.get_compiler('c')
libm = cc.find_library('m', required: false)
msvc = cc.get_argument_syntax() == 'msvc'
checked = get_option('boundscheck') ? 'True' : 'False'

cython = find_program('cython')
shared_name = 'slrfast._kernel._shared'
cython_args = [
  '-Xlanguage_level=3,cdivision=True,cpow=True,wraparound=False,auto_pickle=False',
  '-Xboundscheck=@0@,initializedcheck=@0@'.format(checked),
  # Built-in functions need less code than Cython's function objects. stubtest reads the signatures.
  '-Xbinding=False,embedsignature=True,embedsignature.format=clinic',
  '--include-dir=' + (meson.project_source_root() / 'src'),
  '--include-dir=' + (meson.project_source_root() / 'src/include'),
  '--shared=' + shared_name,
]

# The compiler may neither fuse nor reorder arithmetic: double-double sums depend on each rounding.
if cc.get_id() == 'msvc'
  if cc.version().version_compare('<19.30')
    error('slrfast needs Visual Studio 2022 or newer: older ones fuse arithmetic under /fp:precise')
  endif
  kernel_args = ['/fp:precise']
elif msvc
  # For clang-cl and its kin, /fp:precise allows fusing.
  if not cc.has_argument('/clang:-ffp-contract=off')
    error('slrfast cannot stop ' + cc.get_id() + ' from fusing arithmetic: use MSVC, Clang or GCC')
  endif
  kernel_args = ['/fp:precise', '/clang:-ffp-contract=off']
else
  kernel_args = [
    '-ffp-contract=off',
    '-fno-math-errno',
    '-fno-trapping-math',
    '-fno-strict-aliasing',
    '-D_DEFAULT_SOURCE',
    # A loop becomes vector code only if every call in it is inlined.
    '-DCYTHON_INLINE=inline __attribute__((always_inline))',
  ]
endif

# Cython drops const from its own temporaries, and its integer formatting has false positives.
kernel_args += cc.get_supported_arguments(
  '-Wno-discarded-qualifiers',
  '-Wno-maybe-uninitialized',
  '-Wno-incompatible-pointer-types-discards-qualifiers',
)
# These passes of GCC's spoil the loops over lanes: they spill the accumulators, turn short loops
# into calls, and turn blends back into branches.
kernel_args += cc.get_supported_arguments(
  '-fno-loop-unroll-and-jam',
  '-fno-tree-loop-distribute-patterns',
  '-fno-tree-pre',
  '-fno-tree-sink',
  '-mstringop-strategy=libcall',
  '--param=vect-max-version-for-alias-checks=20',
)

# Have GCC fetch rows some kilobytes ahead. The inner loop is too long for the processor to.
kernel_args += cc.get_supported_arguments(
  '-fprefetch-loop-arrays',
  '--param=prefetch-dynamic-strides=0',
  '--param=prefetch-latency=2400',
  '--param=simultaneous-prefetches=2000',
  '--param=min-insn-to-prefetch-ratio=1',
  '--param=prefetch-min-insn-to-mem-ratio=1',
)

instruction_sets = {'baseline': []}
if host_machine.cpu_family() == 'x86_64'
  instruction_sets += {
    'avx2': msvc ? ['/arch:AVX2'] : ['-march=x86-64-v3'],
    'avx512': msvc ? ['/arch:AVX512'] : ['-march=x86-64-v4', '-mprefer-vector-width=512'],
  }
endif

# The doubles in one register: VECTOR_WIDTH of src/core/vector.pxd.
vector_widths = {'baseline': 2, 'avx2': 4, 'avx512': 8}

# GCC unrolls a loop over 4 lanes before it can vectorize it. This flag prevents that, but also keeps
# every other loop of 4 or more iterations, so none may be nested in a loop over lanes.
no_early_unrolling = cc.get_supported_arguments('--param=max-completely-peel-times=3')
module_args = {
  # The sort's loops are short and scalar. GCC would prefetch each cache line many times in them.
  'groups': cc.get_supported_arguments('-fno-prefetch-loop-arrays', '-funroll-loops'),
  # The window scans loop over 8 lanes, and over rows that are already in the cache.
  'window': cc.get_supported_arguments(
    '--param=max-completely-peel-times=7',
    '-fno-prefetch-loop-arrays',
  ),
  # Unrolling the loop over rows, after it is vectorized, gains 5%.
  'block': [
    no_early_unrolling,
    cc.get_supported_arguments('-funroll-loops', '--param=max-unroll-times=4'),
  ],
  # This distance is about one subtotal. The common one would be four, which is 10% slower.
  'block.avx2': cc.get_supported_arguments('--param=prefetch-latency=600'),
}

# GCC writes this report beside each object. The baseline of x86-64 has no FMA, so it is scalar.
report_args = {}
if get_option('vectorization_report') and cc.get_id() == 'gcc'
  foreach name : ['avx2', 'avx512']
    report_args += {name: '-fdump-tree-vect-optimized-missed'}
  endforeach
endif

requested = get_option('instruction_sets')
if 'native' in requested
  # The widest set whose predefined macro the compiler reports for this processor.
  native = 'baseline'
  if host_machine.cpu_family() == 'x86_64' and cc.has_argument('-march=native')
    foreach name, macro : {'avx2': '__AVX2__', 'avx512': '__AVX512VL__'}
      if cc.get_define(macro, args: '-march=native') != ''
        native = name
      endif
    endforeach
  endif
  requested += native
endif

# Each module is translated to C once. A vectorized one is then compiled for each instruction set,
# into a subdirectory that slrfast/_kernel/__init__.py selects. The slowest come first.
vectorized_modules = ['second_pass', 'core', 'window', 'events', 'groups', 'series', 'input', 'block']
sources = {}
foreach name : vectorized_modules
  sources += {'slrfast._kernel.' + name: 'src' / name / name + '.pyx'}
endforeach
scalar_sources = {
  'slrfast._factorize': 'src/factorize.pyx',
  'slrfast._arrow': 'src/arrow.pyx',
  'slrfast._kernel.indexing': 'src/indexing.pyx',
  'slrfast._kernel.work_queue': 'src/work_queue.pyx',
}

foreach module, source : sources + scalar_sources
  name = module.split('.')[-1]
  directory = fs.parent(module.replace('.', '/'))
  c_source = custom_target(
    input: source,
    output: name + '.c',
    depfile: name + '.c.dep',
    command: [cython, cython_args, '-M', '--module-name', module, '@INPUT@', '-o', '@OUTPUT@'],
  )
  if module in scalar_sources
    py.extension_module(
      name,
      c_source,
      # _arrow has no hot loop.
      override_options: name == '_arrow' ? ['optimization=1'] : [],
      install: true,
      subdir: directory,
    )
    continue
  endif
  foreach instruction_set, flags : instruction_sets
    if instruction_set in requested and cc.has_multi_arguments(flags)
      py.extension_module(
        name,
        c_source,
        c_args: [
          kernel_args,
          flags,
          module_args.get(name, []),
          module_args.get(name + '.' + instruction_set, []),
          report_args.get(instruction_set, []),
          '-DVECTOR_WIDTH=@0@'.format(vector_widths[instruction_set]),
        ],
        dependencies: libm,
        build_subdir: instruction_set,
        install: true,
        subdir: directory / instruction_set,
      )
    endif
  endforeach
endforeach

# Cython's runtime support, such as memoryviews, is compiled once for all modules.
py.extension_module(
  '_shared',
  custom_target(
    output: '_shared.c',
    command: [cython, 'generate-shared', '--module-name', shared_name, '@OUTPUT@'],
  ),
  override_options: ['optimization=1'],
  install: true,
  subdir: 'slrfast/_kernel',
)

# exclude_directories takes exact paths, and every package directory can gain a __pycache__.
list_bytecode_directories = '''
import glob
for directory in ["", *glob.glob("**/", root_dir="slrfast", recursive=True)]:
    print(directory + "__pycache__")
'''
bytecode_directories = run_command(py, '-c', list_bytecode_directories, check: true).stdout().split()
install_subdir(
  'slrfast',
  install_dir: py.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_directories: bytecode_directories,
)
