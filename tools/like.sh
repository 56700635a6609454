#!/usr/bin/env bash
# Builds a hooked server with the options of another: like.sh PG_CONFIG PREFIX

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

like=${1/#\~\//$HOME/}
prefix=${2:-$BUILD_DIR/release}
prefix=${prefix/#\~\//$HOME/}

version=$("$like" --version 2>/dev/null) ||
	die "could not run \"$like\"; set LIKE= to the pg_config program of the server to replace, such as /usr/lib/postgresql/18/bin/pg_config"
configured=$("$like" --configure 2>/dev/null) ||
	die "\"$like\" is not pg_config; set LIKE= to the program of that name beside the server to replace"
[[ $version =~ ^PostgreSQL\ 18[^0-9] ]] ||
	die "\"$like\" belongs to $version, and pg_headway needs 18; name a pg_config of 18, or leave LIKE= out and give the options in CONFIGURE_FLAGS="
[ -n "$configured" ] ||
	die "\"$like\" records no options, as after a build with Meson; leave LIKE= out and give them in CONFIGURE_FLAGS="

# Left out are the options that say where that server lies and who packaged it.
options=()
while IFS= read -r -d '' option; do
	case ${option%%=*} in
	--*prefix | --*dir | --program-* | --disable-rpath | --with-extra-version) ;;
	*) options+=("$option") ;;
	esac
done < <(perl -MText::ParseWords -e 'print "$_\0" for shellwords shift' -- "$configured")

"$ROOT/tools/packages.sh" build "${options[@]}"
"$ROOT/tools/server.sh" release "$prefix" "${options[@]}"

# Some modules, such as output plugins, have no control file.
add_ons() {
	{ find "$("$1" --sharedir)/extension" "$("$1" --pkglibdir)" -maxdepth 1 \
		\( -name '*.control' -o -name '*.so' ! -name 'lib*' \) -printf '%f\n' 2>/dev/null || true; } | sort
}

missing=$(comm -23 <(add_ons "$like") <(add_ons "$prefix/bin/pg_config"))
if [ -n "$missing" ]; then
	say "That server has these extensions and modules, and this one lacks them; install those that you use before you switch:"
	echo "$missing"
else
	say "This server has every extension and module of that one"
fi
