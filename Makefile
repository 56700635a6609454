# pg_headway: plain PGXS, plus commands that build their own server.

srcroot := $(patsubst %/,%,$(dir $(firstword $(MAKEFILE_LIST))))
HEADWAY_VERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" $(srcroot)/extension/pg_headway.control)

# These need no installed PostgreSQL.
OWN_COMMANDS = server patch carry demo test test-full bench lint indent dist deb image check

ifneq (,$(filter $(OWN_COMMANDS),$(MAKECMDGOALS)))

ifneq (,$(filter-out $(OWN_COMMANDS),$(MAKECMDGOALS)))
$(error run "make $(filter $(OWN_COMMANDS),$(MAKECMDGOALS))" on its own)
endif

.PHONY: $(OWN_COMMANDS)
.NOTPARALLEL:
export PREFIX LIKE INTO ONLY TO
export BASE BASE_USER BUILDER IMAGE IMAGE_FLAGS

server:
ifdef LIKE
	@$(srcroot)/tools/like.sh "$$LIKE" "$$PREFIX"
else
	@$(srcroot)/tools/packages.sh build
	@$(srcroot)/tools/server.sh release "$$PREFIX"
endif

patch:
	@$(srcroot)/tools/source.sh save "$$INTO"

carry:
	@$(srcroot)/tools/carry.sh "$$TO"

demo bench:
	@$(srcroot)/tools/bench.sh $@

test:
	@$(srcroot)/tools/test.sh

test-full:
	@$(srcroot)/tools/test.sh full

lint:
	@$(srcroot)/tools/lint.sh

indent:
	@$(srcroot)/tools/lint.sh indent

dist deb image:
	@$(srcroot)/tools/$@.sh $(HEADWAY_VERSION)

# PGXS's own check succeeds without running a test.
check:
	$(error "make check" has no server to run on; use "make test", or "make installcheck" on a running server)

else

MODULE_big = pg_headway
OBJS = $(patsubst $(srcroot)/%.c,%.o,$(sort $(shell find $(srcroot)/extension -name '*.c')))
MODULEDIR = extension
DATA = extension/pg_headway.control
DOCS = extension/pg_headway_advise.sql
SCRIPTS = extension/pg_headway_check
INSTALL_SQL = extension/pg_headway--$(HEADWAY_VERSION).sql
UPDATE_0_1_0 = extension/pg_headway--0.1.0--0.2.0.sql
UPDATE_0_2_0 = extension/pg_headway--0.2.0--$(HEADWAY_VERSION).sql
DATA_built = $(INSTALL_SQL) $(UPDATE_0_1_0) $(UPDATE_0_2_0)
PG_CPPFLAGS = -I$(srcroot)/extension/common -DHEADWAY_VERSION='"$(HEADWAY_VERSION)"'
SHLIB_LINK = $(filter -llz4,$(LIBS))
REGRESS = $(basename $(notdir $(sort $(wildcard $(srcroot)/sql/*.sql))))
REGRESS_PREP = pgtap
EXTRA_CLEAN = .deps pgtap.sql

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs 2>/dev/null)

ifeq (,$(PGXS))
$(error could not run "$(PG_CONFIG)"; build a server with "make server PREFIX=dir", then pass PG_CONFIG=dir/bin/pg_config)
endif

ifeq (,$(wildcard $(shell $(PG_CONFIG) --includedir-server)/utils/hook_api.h))
ifneq (,$(filter-out clean distclean uninstall,$(or $(MAKECMDGOALS),all)))
$(error the server of "$(PG_CONFIG)" was not built with core_hooks.patch; build one with "make server PREFIX=dir", then pass PG_CONFIG=dir/bin/pg_config)
endif
endif

# PGXS names dependency files by base name alone, and features share names.
override autodepend =

include $(PGXS)

COMPILE.c += -MMD -MP -MF .deps/$(subst /,_,$@).d
-include $(wildcard .deps/*.d)

# Objects built for one server must not be linked for another.
.deps/server: FORCE
	@$(MKDIR_P) .deps $(sort $(dir $(OBJS)))
	@$(PG_CONFIG) | cmp -s - $@ || $(PG_CONFIG) >$@

$(OBJS): .deps/server

# Only the source shows whether another release has changed what we mirror.
PG_SOURCE ?= $(shell sed -n 's/^abs_top_srcdir = //p' $(top_builddir)/src/Makefile.global)
ifneq ($(VERSION),$(shell sed -n 's/^release //p' $(srcroot)/extension/mirrors.txt))
$(OBJS): | check-mirrors
endif
check-mirrors:
	@$(srcroot)/tools/mirrors.pl check '$(PG_SOURCE)' $(VERSION)

# Each script is the preamble, the module's file of that name, then each feature's.
# The advice becomes the body of a function, which sets search_path itself.
sql_parts = $(srcroot)/extension/pg_headway_advise.sql $(srcroot)/extension/preamble.sql \
	$(wildcard $(srcroot)/extension/$(1)) $(sort $(wildcard $(srcroot)/extension/*/$(1)))

$(INSTALL_SQL): $(call sql_parts,objects.sql)
$(UPDATE_0_1_0): $(call sql_parts,update_0.1.0.sql)
$(UPDATE_0_2_0): $(call sql_parts,update_0.2.0.sql)
$(DATA_built): | .deps/server
	sed -e '/^-- The advice goes here/{r $<' -e 'd}' $(filter-out $<,$^) | sed '/^SET search_path/d' >$@

# The suites read pgTAP from a file, so the server needs none installed.
pgtap:
	@$(srcroot)/tools/pgtap.sh pgtap.sql

# PGXS installs these without their directory, but would uninstall them with it.
uninstall: uninstall-by-name
uninstall-by-name:
	rm -f '$(DESTDIR)$(docdir)/$(docmoduledir)/$(notdir $(DOCS))' '$(DESTDIR)$(bindir)/$(notdir $(SCRIPTS))'

.PHONY: FORCE check-mirrors pgtap uninstall-by-name

endif
