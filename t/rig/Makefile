# The test rig, the unit tests and the fuzzers.  tools/build.sh runs this in
# the extension's object directory, after the extension's own build.

rig := $(patsubst %/,%,$(dir $(firstword $(MAKEFILE_LIST))))
source := $(rig)/../..

libdir := $(shell $(PG_CONFIG) --libdir)
pkglibdir := $(shell $(PG_CONFIG) --pkglibdir)
server_cflags := $(shell $(PG_CONFIG) --cflags) $(COPT)
server_cppflags := -D_GNU_SOURCE -I$(source)/t/unit -I$(source)/extension -I$(source)/extension/common -I$(shell $(PG_CONFIG) --includedir-server)
server_libs := -L$(libdir) -L$(pkglibdir) -lpgcommon -lpgport -llz4 -lm
rig_cflags := -O2 -g -Wall -Wextra -D_GNU_SOURCE $(COPT)

sources := $(shell find $(source)/extension -name '*.c')
headers := $(shell find $(source)/extension -name '*.h')
unit_tests := $(patsubst $(source)/t/%.c,%,$(wildcard $(source)/t/unit/*_test.c $(source)/t/unit/*/*_test.c))
fuzzers := $(patsubst $(source)/t/%.c,%,$(wildcard $(source)/t/fuzz/*_fuzz.c))
disk_model := $(rig)/disk_model.c $(rig)/disk_directories.c
programs := $(patsubst $(rig)/%.c,rig/%,$(filter-out $(disk_model),$(wildcard $(rig)/*.c)))
modules := $(patsubst $(source)/t/modules/%.c,rig/%.so,$(wildcard $(source)/t/modules/*.c))

.PHONY: rig units fuzzers
rig: $(programs) $(modules) rig/disk_model.so
units: $(unit_tests)
fuzzers: $(fuzzers)

rig/disk_model.so: $(disk_model) $(wildcard $(rig)/*.h)
	@mkdir -p $(@D)
	$(CC) $(rig_cflags) -shared -fPIC -o $@ $(disk_model) -ldl -pthread

# Servers find these through dynamic_library_path.  The stock one has no sanitizers.
rig/%.so: $(source)/t/modules/%.c
	@mkdir -p $(@D)
	$(CC) $(filter-out -fsanitize=%,$(server_cflags)) $(server_cppflags) -shared -fPIC -o $@ $<

rig/%: $(rig)/%.c $(wildcard $(rig)/*.h)
	@mkdir -p $(@D)
	$(CC) $(rig_cflags) -I$(shell $(PG_CONFIG) --includedir) -o $@ $< \
		-L$(libdir) -Wl,-rpath,$(libdir) -lpq -pthread

# From an archive the linker takes only the files that a test calls.
extension.a: $(patsubst $(source)/%.c,%.o,$(sources))
	rm -f $@ && $(AR) qcs $@ $^

unit/%: $(source)/t/unit/%.c $(source)/t/unit/assertions.c extension.a
	@mkdir -p $(@D)
	$(CC) $(server_cflags) $(server_cppflags) -o $@ $^ $(server_libs) -lcmocka

fuzz_cflags := -O1 -g -fno-strict-aliasing -fwrapv -fsanitize=address,undefined -fno-sanitize-recover=all

fuzz/%.o: $(source)/%.c $(headers)
	@mkdir -p $(@D)
	clang $(fuzz_cflags) -fsanitize=fuzzer-no-link $(server_cppflags) -DHEADWAY_VERSION='""' -c -o $@ $<

fuzz/extension.a: $(patsubst $(source)/%.c,fuzz/%.o,$(sources))
	rm -f $@ && $(AR) qcs $@ $^

fuzz/%_fuzz: $(source)/t/fuzz/%_fuzz.c $(source)/t/unit/assertions.c fuzz/extension.a
	clang $(fuzz_cflags) -fsanitize=fuzzer $(server_cppflags) -o $@ $^ $(server_libs)
