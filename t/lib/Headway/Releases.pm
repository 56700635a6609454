# The earlier releases, whose data and SQL objects this one must take over.
package Headway::Releases;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use File::Copy;
use PostgreSQL::Test::Utils;

our @EXPORT = qw(releases release_prefix install_release_sql);

sub releases
{
	return qw(0.1.0 0.2.0);
}

# Where tools/released.sh has installed that release's server and extension.
sub release_prefix
{
	my ($version) = @_;
	return "$ENV{RELEASES_DIR}/$version";
}

# Returns the statements that create the extension as that release did.
sub install_release_sql
{
	my ($version) = @_;
	my $directory = PostgreSQL::Test::Utils::tempdir;
	mkdir "$directory/extension";
	copy($_, "$directory/extension") or die "$_: $!"
	  for 'extension/pg_headway.control', "t/released/pg_headway--$version.sql";
	return "SET extension_control_path = '$directory'; CREATE EXTENSION pg_headway VERSION '$version'; RESET extension_control_path;";
}

1;
