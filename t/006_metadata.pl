# META.json meets version 1.0.0 of PGXN's specification, and agrees with the
# rest of the project.
use strict;
use warnings FATAL => 'all';

use JSON::PP;
use PostgreSQL::Test::Utils;
use Test::More;

my $meta = decode_json(slurp_file('META.json'));
my $semantic_version = qr/(?:0|[1-9]\d*)(?:\.(?:0|[1-9]\d*)){2}/;
my $version_range = qr/(?:[<>]=?|[=!]=)? ?$semantic_version/;

my @required = qw(name abstract version maintainer license provides meta-spec);
my %allowed = map { $_ => 1 } @required,
  qw(description generated_by tags no_index prereqs release_status resources);
ok($meta->{$_}, "it has $_") for @required;
is_deeply([ grep { !$allowed{$_} && !/^x_/i } keys %$meta ], [], 'and no unknown key');
is($meta->{'meta-spec'}{version}, '1.0.0', 'meta-spec');
is($meta->{name}, 'pg_headway', 'name');
is($meta->{license}, 'postgresql', 'license');
like($meta->{version}, qr/\A$semantic_version\z/, 'version');
like($meta->{release_status}, qr/\A(stable|testing|unstable)\z/, 'release_status');
like($_, qr{\A[^/\\[:cntrl:]]{2,255}\z}, "tag $_") for @{ $meta->{tags} };
like(
	$meta->{prereqs}{runtime}{requires}{PostgreSQL},
	qr/\A$version_range(, $version_range)*\z/,
	'the range of PostgreSQL versions');

my $extension = $meta->{provides}{pg_headway};
ok(-f $extension->{$_}, "the extension's $_ exists") for qw(file docfile);

# sql/module.sql ties the module's version to the control file's.
my %versions = (
	provides => $extension->{version},
	'the control file' =>
	  slurp_file('extension/pg_headway.control') =~ /^default_version = '(.*)'/m,
	'the changelog' => slurp_file('CHANGELOG.md') =~ /^## (\S+)/m);
is($versions{$_}, $meta->{version}, "$_ has the same version") for sort keys %versions;

# The patch is known to build on the pinned release alone.
my ($minor) = slurp_file('tools/fetch.sh') =~ /package=postgresql-18 .*version=18\.(\d+)/;
is($meta->{prereqs}{runtime}{requires}{PostgreSQL}, ">= 18.$minor.0, < 18.${\ ($minor + 1)}.0", 'it claims the pinned release');
like(slurp_file('extension/mirrors.txt'), qr/^release 18\.$minor$/m, 'which the extension mirrors');

# git folds a long subject.
my $patch = slurp_file('core_hooks.patch') =~ s/^Subject: .*\K\n(?= )//mgr;
my $manual = slurp_file('docs/hooks.md');
ok(index($manual, "| $_ |") >= 0, "docs/hooks.md lists the commit \"$_\"") for $patch =~ /^Subject: \[.*?\] (.*)/mg;
is(join(' ', grep { $manual !~ /`$_`/ } $patch =~ /^\+\t\w.*?\(\*(\w+)\) \(/mg), '', 'and every hook');

done_testing();
