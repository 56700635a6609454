#!/usr/bin/env bash
# Builds PostgreSQL and installs it: server.sh FLAVOUR [PREFIX [CONFIGURE_OPTION...]]
#
#   release    hooked and optimised
#   check      hooked, with assertions and injection points
#   sanitize   as check, under AddressSanitizer and UBSan
#   stock      as release, without core_hooks.patch
#
# The installation is relocatable, so one build serves any PREFIX.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

flavour=${1:-}
prefix=${2:-$BUILD_DIR/$flavour}
prefix=${prefix/#\~\//$HOME/}
tree=$PATCHED_TREE
options=(--prefix=/pgsql --enable-depend --enable-tap-tests
	--with-lz4 --with-zstd --with-ssl=openssl --with-icu)
if pkg-config --exists liburing; then
	options+=(--with-liburing)
fi
checked=(--enable-cassert --enable-injection-points --enable-debug)

case $flavour in
release) ;;
stock) tree=$PRISTINE_TREE ;;
check) options+=("${checked[@]}" CFLAGS=-O1) ;;
sanitize)
	# Line numbers serve the reports, and these flags compile three times as fast as -O1 -g.
	options+=("${checked[@]}" "CFLAGS=-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
		"LDFLAGS=-fsanitize=address,undefined")
	;;
*) die "usage: $0 release|check|sanitize|stock [PREFIX]" ;;
esac
read -r -a extra_options <<<"${CONFIGURE_FLAGS:-}"
options+=("${@:3}" "${extra_options[@]}")

if ! mkdir -p "$prefix" || [ ! -w "$prefix" ]; then
	die "cannot write to $prefix; choose another PREFIX, or run this as its owner"
fi
prefix=$(cd "$prefix" && pwd -P)

"$ROOT/tools/source.sh" apply

objects=$BUILD_DIR/obj-$flavour
log=$BUILD_DIR/logs/server-$flavour.log

if [ "${options[*]}" != "$(cat "$objects/configured" 2>/dev/null)" ]; then
	rm -rf "$objects"
	mkdir -p "$objects"
	(cd "$objects" && logged "$log" "Configuring PostgreSQL ($flavour)" "$tree/configure" "${options[@]}")
	echo "${options[*]}" >"$objects/configured"
fi

build_and_stage() {
	# The second path is for pg_regress and isolationtester, under lib/pgxs.
	# shellcheck disable=SC2016  # for the dynamic linker to expand
	local make=(make -s -j"$JOBS" -C "$objects" "DESTDIR=$objects/staged"
		'rpathdir=$$ORIGIN/../lib:$$ORIGIN/../../../..')
	"${make[@]}" world-bin &&
		"${make[@]}" install-world-bin &&
		if [[ ${options[*]} == *injection-points* ]]; then
			"${make[@]}" -C src/test/modules/injection_points install
		fi
}

if [ ! -f "$objects/built" ] || [ -n "$(find "$tree" -name .git -prune -o -type f -newer "$objects/built" -print -quit)" ]; then
	rm -f "$objects/built"
	touch "$objects/building"
	logged "$log" "Building PostgreSQL ($flavour; a few minutes the first time)" build_and_stage
	mv "$objects/building" "$objects/built"
fi

rsync -rlp --checksum "$objects/staged/pgsql/" "$prefix/"
say "PostgreSQL ($flavour) is in $prefix"
