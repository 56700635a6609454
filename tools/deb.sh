#!/usr/bin/env bash
# Writes a Debian package of the hooked server and the extension: deb.sh VERSION
#
# It shares no file with Debian's PostgreSQL packages, so neither replaces the other.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

package=postgresql-18-headway
prefix=/usr/lib/pg_headway/18

command -v dpkg >/dev/null || die "make deb needs Debian or a derivative; elsewhere, use make server"
"$ROOT/tools/packages.sh" build deb
"$ROOT/tools/build.sh" debian

scratch=$(mktemp -d "$BUILD_DIR/deb.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
tree=$scratch/debian/$package
documents=$tree/usr/share/doc/$package

mkdir -p "$tree/DEBIAN" "$tree$prefix" "$documents"
cp -a "$BUILD_DIR/debian/." "$tree$prefix"
cp -r "$ROOT"/{README.md,CHANGELOG.md,docs} "$documents"
cat "$ROOT/LICENSE" "$PATCHED_TREE/COPYRIGHT" >"$documents/copyright"
chmod -R u=rwX,go=rX "$tree"

# dpkg-shlibdeps insists on a source package around it.
touch "$scratch/debian/control"
mapfile -t binaries < <(grep -rlP '^\x7fELF' "$tree$prefix/bin" "$tree$prefix"/lib/*.so)
libraries=$(env -C "$scratch" dpkg-shlibdeps -O --ignore-missing-info --warnings=0 \
	-l"$tree$prefix/lib" "${binaries[@]}")

version=$1+pg$("$BUILD_DIR/debian/bin/pg_config" --version | cut -d' ' -f2)
architecture=$(dpkg --print-architecture)
cat >"$tree/DEBIAN/control" <<END
Package: $package
Version: $version
Architecture: $architecture
Maintainer: The pg_headway project
Installed-Size: $(du -sk "$tree" | cut -f1)
Depends: ${libraries#*=}, tzdata
Section: database
Priority: optional
Description: PostgreSQL 18 with pg_headway and its hooks
 A server, its client programs and contrib, in $prefix.
 It creates no cluster and starts no service.
END

file=$ROOT/${package}_${version}_$architecture.deb
dpkg-deb --root-owner-group -Zgzip --build "$tree" "$scratch/package.deb" >/dev/null
mv "$scratch/package.deb" "$file"
say "Wrote $file"
