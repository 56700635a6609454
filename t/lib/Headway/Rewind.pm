# Rejoining an old primary as failover tools do: with a role that only reads files.
package Headway::Rewind;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use Headway::Files;
use IPC::Run;
use PostgreSQL::Test::Utils;

our @EXPORT = qw(create_rewind_role rewind follow);

sub create_rewind_role
{
	my ($node) = @_;
	$node->query(
		'CREATE ROLE rewinder LOGIN;
		GRANT EXECUTE ON FUNCTION pg_ls_dir(text, boolean, boolean), pg_stat_file(text, boolean),
			pg_read_binary_file(text), pg_read_binary_file(text, bigint, bigint, boolean) TO rewinder');
	return;
}

# Makes a node, running or not, stream from another.
sub follow
{
	my ($node, $upstream) = @_;
	$node->configure(primary_conninfo => $upstream->connstr . ' application_name=' . $node->name);
	$node->set_standby_mode;
	return;
}

# Returns whether pg_rewind succeeded, and what it said.  The target is stopped.
sub rewind
{
	my ($target, $source) = @_;
	my $configuration = $target->data_dir . '/postgresql.conf';
	my $own_settings = slurp_file($configuration);
	my $succeeded = IPC::Run::run(
		[
			qw(pg_rewind --no-sync --target-pgdata), $target->data_dir,
			'--source-server' => $source->connstr('postgres') . ' user=rewinder'
		],
		'>&' => \my $output);
	print $output;
	replace_file($configuration, $own_settings);
	follow($target, $source) if $succeeded;
	return ($succeeded, $output);
}

1;
