#!/usr/bin/env bash
# Writes an apt repository to debs/: deb.sh VERSION
#
# It holds the distribution's own postgresql-18 packages, rebuilt with
# core_hooks.patch, and postgresql-18-headway with the extension.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

version=$1
server=postgresql-18
package=$server-headway
work=$BUILD_DIR/deb
tree=$work/$server
profiles=nocheck

# The hooked server provides this, and the extension depends on it.
hook_api=$(sed -n 's/^+#define HEADWAY_HOOK_API_VERSION //p' "$ROOT/core_hooks.patch")
hooks="$package-hooks (= $hook_api)"

command -v apt-get >/dev/null || die "make deb needs Debian or a derivative; elsewhere, use make server"
[ -n "$(apt-cache madison "$server")" ] ||
	die "apt knows no $server here, so there is no source package to rebuild; run apt-get update, add a repository that has it (such as the PostgreSQL project's), or use make server"
"$ROOT/tools/packages.sh" deb

scratch=$(mktemp -d "$BUILD_DIR/deb.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

# Asks this machine's repositories for their sources, which few machines list.
# Some repositories have none, so the update may fail in part.
download_source() {
	mkdir -p "$scratch/parts"
	find /etc/apt -maxdepth 2 \( -path /etc/apt/sources.list -o -path '/etc/apt/sources.list.d/*' \) \
		-exec cp -L -t "$scratch/parts" {} +
	sed -i -E 's/^\s*deb\s/deb-src /; s/^Types:.*/Types: deb-src/I' "$scratch"/parts/*
	private_apt "$scratch" update || true
	private_apt "$scratch" source --only-source --download-only "$server"
}

# Debian's source, with the patch and a version of its own.  The suffix sorts
# above Debian's rebuilds (+b1) and below its security updates (+deb14u1).
prepare_source() {
	local source=$scratch/source
	dpkg-source --extract "$scratch"/downloads/*.dsc "$source" >/dev/null 2>&1 ||
		die "could not unpack the source package of $server; run this again"
	patch -d "$source" -p1 --fuzz=0 --forward --batch --quiet --no-backup-if-mismatch <"$ROOT/core_hooks.patch" || die_of_patch
	"$ROOT/tools/mirrors.pl" check "$source"
	server_version=$(dpkg-parsechangelog -l"$source/debian/changelog" -SVersion)+build.headway$version

	# Every file gets this date.  With Debian's, an image's layer or rsync would take a
	# program of unchanged size for the stock one, and leave it out.
	cat - "$source/debian/changelog" >"$scratch/changelog" <<END
$server ($server_version) UNRELEASED; urgency=medium

  * Apply core_hooks.patch of pg_headway $version.

 -- The pg_headway project <pg_headway@localhost>  $(date -R)

END
	mv "$scratch/changelog" "$source/debian/changelog"
	sed -i "/^Package: $server\$/,/^\$/ s/^Provides:/& $hooks,/" "$source/debian/control"
	grep -qF "$hooks" "$source/debian/control" ||
		die "$server's debian/control has no Provides field to add to; adapt tools/deb.sh, or use make server"

	# Debian's rules compile one file at a time, and do not track headers.
	# shellcheck disable=SC2016  # for make to expand
	echo 'MAKE += -j$(JOBS) autodepend=yes' >>"$source/debian/rules"
}

# Objects are kept for as long as the version is, so a changed patch compiles
# only what it touches.  Debian's run of PostgreSQL's tests is left out.
build_server() {
	local sum
	sum=$({ cat "$ROOT/core_hooks.patch" && declare -f prepare_source build_server; } | sha256sum)
	if [ "$(cat "$work/version" 2>/dev/null)" != "$server_version" ]; then
		rm -rf "$work"
		mkdir "$work"
		echo "$server_version" >"$work/version"
	elif [ "$(cat "$work/built" 2>/dev/null)" = "$sum" ]; then
		return
	fi
	rm -f "$work/built" "$work"/*.deb
	rsync -rlp --checksum --delete --exclude=/build "$scratch/source/" "$tree/"

	logged "$BUILD_DIR/logs/deb-server.log" "Building $server $server_version (a quarter of an hour the first time)" \
		env -C "$tree" DEB_BUILD_OPTIONS="nocheck noautodbgsym" \
		dpkg-buildpackage --build=any --no-pre-clean --no-sign --build-profiles="$profiles"
	echo "$sum" >"$work/built"
}

# Builds against the new packages, unpacked, and installs to Debian's paths.
install_extension() {
	local unpacked=$scratch/unpacked file
	for file in "$work"/{postgresql-client-18,postgresql-server-dev-18,libpq-dev}_*.deb; do
		dpkg-deb --extract "$file" "$unpacked" || return
	done
	# make cannot take every path that a checkout may have.
	rsync -a --exclude='*.o' --exclude='pg_headway--*.sql' "$ROOT"/{Makefile,extension,tools} "$scratch/extension/" &&
		make -s -j"$JOBS" -C "$scratch/extension" install "DESTDIR=$1" with_llvm=no "PG_SOURCE=$tree" \
			"PG_CONFIG=$unpacked/usr/lib/postgresql/18/bin/pg_config" \
			bindir=/usr/lib/postgresql/18/bin pkglibdir=/usr/lib/postgresql/18/lib \
			datadir=/usr/share/postgresql/18 docdir=/usr/share/doc "docmoduledir=$package"
}

build_extension() {
	local root=$scratch/debian/$package libraries
	local documents=$root/usr/share/doc/$package module=$root/usr/lib/postgresql/18/lib/pg_headway.so

	logged "$BUILD_DIR/logs/deb-extension.log" "Building $package" install_extension "$root"
	cp -r "$ROOT"/{README.md,CHANGELOG.md,docs,monitoring} "$documents"
	cp "$ROOT/LICENSE" "$documents/copyright"
	mkdir "$root/usr/bin"
	ln -s ../lib/postgresql/18/bin/pg_headway_check "$root/usr/bin"
	install -D "$ROOT/tools/debian/preinst" "$root/DEBIAN/preinst"
	chmod -R u=rwX,go=rX "$root"

	# dpkg-shlibdeps insists on a source package around it.
	touch "$scratch/debian/control"
	libraries=$(env -C "$scratch" dpkg-shlibdeps -O --warnings=0 "$module")

	# Without Protected, apt would remove this package to make way for a newer
	# stock server, and the clusters that preload it would not start.
	cat >"$root/DEBIAN/control" <<END
Package: $package
Version: $version+pg${server_version%+build.headway*}
Architecture: $(dpkg --print-architecture)
Maintainer: The pg_headway project <pg_headway@localhost>
Installed-Size: $(du -sk "$root" | cut -f1)
Depends: $hooks, $server (= $server_version), ${libraries#*=}
Protected: yes
Section: database
Priority: optional
Description: faster write and replication path for PostgreSQL 18
 Early WAL send, double writes, lazy snapshots for logical decoding and
 parallel apply, each behind a setting.
END
	dpkg-deb --root-owner-group --build "$root" "$scratch/debs" >/dev/null
}

log=$BUILD_DIR/logs/deb-source.log
say "Fetching the source package of $server"
if ! download_source >"$log" 2>&1; then
	tail -n 10 "$log" >&2
	die "no repository of this machine gives the source package of $server; check the network, add one that does, or use make server"
fi
prepare_source
logged "$BUILD_DIR/logs/deb-dependencies.log" "Installing what $server needs to build" \
	apt_as_root build-dep --arch-only --build-profiles "$profiles" "$scratch/source"
build_server

# The patch does not touch the client libraries, so those stay Debian's.
mkdir "$scratch/debs"
cp "$work"/postgresql-*.deb "$scratch/debs"
build_extension
(cd "$scratch/debs" && dpkg-scanpackages . >Packages 2>"$BUILD_DIR/logs/deb-index.log")
rsync -r --delete "$scratch/debs/" "$ROOT/debs/"
say "Wrote the packages and their index to $ROOT/debs"
