# "make carry" takes the real series to a made-up release.  That has changed every
# file of the series, and has one of the fixes in words of its own.
use strict;
use warnings FATAL => 'all';

use File::Path qw(make_path);
use PostgreSQL::Test::Utils;
use Test::More;

# Not tmpfs, which may not allow programs.
my $work = "$ENV{REAL_DISK_DIR}/carry";
my ($project, $next) = ("$work/project", "$work/postgresql-18.99");
make_path($project);
system_or_bail(qw(cp -r Makefile META.json core_hooks.patch extension tools), $project);
system_or_bail('cp', '-r', $ENV{PRISTINE_TREE}, $next);

my $patch = slurp_file('core_hooks.patch');
my %touched = map { $_ => 1 } $patch =~ m{^--- a/(.*\.[ch])$}mg;
string_replace_file("$next/$_", 'Copyright', 'copyright') for grep { -f "$next/$_" } keys %touched;
string_replace_file("$next/configure", "PACKAGE_VERSION='18\\.\\d+'", "PACKAGE_VERSION='18.99'");
string_replace_file(
	"$next/src/backend/replication/logical/reorderbuffer.c",
	'\t\tReorderBufferMaybeMarkTXNStreamed\(rb, subtxn\);',
	"\t\tif (txn->txn_flags & RBTXN_IS_STREAMED)\n\t\t\tReorderBufferMaybeMarkTXNStreamed(rb, subtxn);");
string_replace_file("$next/src/backend/replication/logical/worker.c",
	'logicalrep_rel_open\(relid, RowExclusiveLock', 'logicalrep_rel_open(relid, (RowExclusiveLock)');
system_or_bail('tar', '-C', $work, '-cf', "$next.tar", 'postgresql-18.99');

my ($pinned) = run_command([qw(tools/fetch.sh postgresql)]);
local $ENV{BUILD_DIR} = "$work/build";
my ($report, $progress) = run_command([ 'make', '-s', '-C', $project, 'carry', "TO=$next.tar", "PG_TARBALL=$pinned" ]);
note $progress, $report;

cmp_ok(scalar(() = $progress =~ /Trying \S+ on 18\.99 without its fix/g), '>=', 10, 'the tests of the fixes are tried on that release');
is_deeply([ $report =~ /^commit \d+, "(.*)"$/mg ], ['Do not mark a subtransaction as streamed when nothing was'],
	'only the fix that it has is left out');
like($report, qr/^ReorderBufferTruncateTXN in /m, 'the report names the function of that fix');
like($report, qr/^\tapply_handle_insert in /m, 'and the mirrored code that has changed');

command_ok([ "$project/tools/source.sh", 'apply' ], 'the new patch applies to the release');
my ($changes) = run_command([ qw(diff -r -I opyright -x .git -x configure), $ENV{PATCHED_TREE}, "$work/build/postgres" ]);
is_deeply([ $changes =~ m{^diff .*/([\w.]+)$}mg ], [qw(reorderbuffer.c worker.c)], 'and gives the same source, but for what the release changed');

done_testing();
