# A node with double writes on, and ways to tear its pages.
package Headway::DoubleWriter;

use strict;
use warnings FATAL => 'all';

use parent 'Headway::Node';

use Headway::Files;
use Test::More ();

# Takes settings, "new" for the options of new, and "init" for those of init.
# Returns a running node.
sub launch
{
	my ($class, $name, %settings) = @_;
	my $self = $class->new($name, disk => { power_cuts => 1 }, %{ delete $settings{new} // {} });
	$self->init(allows_streaming => 1, %{ delete $settings{init} // {} });
	$self->configure(
		'pg_headway.torn_page_protection' => 'double_writes',
		autovacuum => 'off',
		checkpoint_timeout => '1h',
		%settings);
	$self->start;
	$self->query(
		'CREATE EXTENSION pg_headway; CREATE EXTENSION pg_buffercache; CREATE EXTENSION amcheck; CHECKPOINT');
	return $self;
}

sub protect_by
{
	my ($self, $mode) = @_;
	$self->set('pg_headway.torn_page_protection' => $mode);
	$self->wait_until('SHOW full_page_writes', $mode eq 'full_pages' ? 'on' : 'off');
	return;
}

sub double_writes
{
	my ($self, $column) = @_;
	return $self->counter('double_writes', $column);
}

# Whether double writes are active, and the detail.
sub status
{
	my ($self) = @_;
	return $self->query("SELECT active, detail FROM headway.status WHERE feature = 'double_writes'");
}

# Makes this standby complete a restartpoint, at a new checkpoint unless told otherwise.
sub restartpoint_after
{
	my ($self, $primary, %options) = @_;
	$primary->query('CHECKPOINT') if $options{checkpoint} // 1;
	$primary->wait_for_catchup($self);
	$self->query('CHECKPOINT');
	return;
}

# Sends every dirty page to its file, where it is not synced.
sub write_out
{
	my ($self) = @_;
	$self->query('SELECT pg_buffercache_evict_all()');
	$self->wait_until('SELECT pages_staged = 0 FROM headway.double_writes');
	return;
}

sub images_are
{
	my ($self, $shown, $when) = @_;
	$self->wait_until('SHOW full_page_writes', $shown);
	$self->query('CHECKPOINT');
	Test::More::is($self->query('SELECT full_page_writes FROM pg_control_checkpoint()'), $shown eq 'on' ? 't' : 'f', "images are $shown $when");
	return;
}

sub path_of
{
	my ($self, $relation) = @_;
	return $self->data_dir . '/' . $self->query("SELECT pg_relation_filepath('$relation')");
}

# Kills the server, and ruins half of block 0 in each of these files.
sub crash_and_tear
{
	my ($self, @paths) = @_;
	$self->power_cut(loss => 0);
	overwrite($_, 4096, 'torn' x 1024) for @paths;
	return;
}

sub marker
{
	my ($self) = @_;
	return $self->data_dir . '/pg_serial/pg_headway.double_writes.required';
}

sub guard
{
	my ($self) = @_;
	return $self->data_dir . '/pg_replslot/pg_headway.double_writes.required';
}

sub log_file
{
	my ($self) = @_;
	return $self->data_dir . '/pg_serial/pg_headway.double_write_log';
}

1;
