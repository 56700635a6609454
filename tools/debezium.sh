#!/usr/bin/env bash
# Puts Debezium's embedded engine, and the program that the tests run it with, into build/debezium.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

source=$ROOT/t/full/debezium
home=$BUILD_DIR/debezium
sum=$(cat "$source"/* | sha256sum)
[ "$sum" != "$(cat "$home/built" 2>/dev/null)" ] || exit 0

command -v mvn >/dev/null || "$ROOT/tools/packages.sh" java

build() {
	mvn --batch-mode --file "$source/pom.xml" "-DoutputDirectory=$home" \
		org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies &&
		javac -cp "$home/*" -d "$home" "$source/PrintChanges.java"
}

rm -rf "$home"
logged "$BUILD_DIR/logs/debezium.log" "Fetching Debezium with Maven" build
echo "$sum" >"$home/built"
