# headway.status says why a subscription does less than it could, and for no longer than that is so.
# The tests of decoding, of commits out of order and of shared memory check the rest of its causes.
use strict;
use warnings FATAL => 'all';

use Headway::Subscriber;
use Headway::Wait;
use Test::More;

my $publisher = Headway::Subscriber->new_publisher('publisher', stock => 1);
my $subscriber = Headway::Subscriber->launch('subscriber', $publisher, max_worker_processes => 5, wal_retrieve_retry_interval => '100ms');

sub status_becomes
{
	my ($pattern, $what) = @_;
	my $status;
	eval { wait_for($what, sub { ($status = $subscriber->status_detail) =~ $pattern }); 1 } or note $@;
	like($status, $pattern, $what);
	return;
}

sub applies_a_row
{
	$publisher->query('INSERT INTO t VALUES (1)');
	$subscriber->catch_up;
	return;
}

my $all_is_well = qr/^t\|$/;

status_becomes(qr/^f\|There is no subscription/, 'without a subscription');
$subscriber->both('CREATE TABLE t (n int)');
$subscriber->subscribe($publisher, 'everything', with => 'copy_data = off');
status_becomes($all_is_well, 'with one');

applies_a_row();
status_becomes(qr/^t\|Subscription "subscriber": Not all of its workers could start/, 'with a pool that is too small');
$subscriber->set(max_parallel_workers_per_gather => 8);
$subscriber->backlog('INSERT INTO t VALUES (1)');
status_becomes(qr/^t\|.*no worker slot is spare/, 'with no pool');

my $log = $subscriber->log_of(
	sub {
		$subscriber->set('pg_headway.apply_workers' => 0);
		status_becomes(qr/^f\|$/, 'when it is turned off');
		$subscriber->set('pg_headway.apply_workers' => 4);
		applies_a_row();
	});
unlike($log, qr/terminated by signal/, 'and on again, before the next pool may be tried');
status_becomes(qr/^t\|.*no worker slot is spare/, 'there is still none');
$subscriber->set(max_parallel_workers_per_gather => 2, 'pg_headway.debug_force_apply_pool' => 'off');
status_becomes($all_is_well, 'until a slot is spare');

for my $case (
	[ default_transaction_isolation => 'serializable', 'read committed', qr/one transaction at a time, because they are serializable/ ],
	[ 'pg_headway.apply_batch_size' => 1, 64, qr/merges no transactions, because "pg_headway.apply_batch_size" is 1/ ])
{
	my ($setting, $value, $default, $cause) = @$case;
	$subscriber->set($setting => $value);
	status_becomes(qr/^t\|.*$cause/, "with $setting = $value");
	$subscriber->set($setting => $default);
	status_becomes($all_is_well, 'and without');
}

$subscriber->query("ALTER SUBSCRIPTION subscriber SKIP (lsn = 'FF/0')");
status_becomes(qr/^t\|.*the one that is to be skipped/, 'with SKIP');
$subscriber->query('ALTER SUBSCRIPTION subscriber SKIP (lsn = NONE); ALTER TABLE t ADD CONSTRAINT users CHECK (public.slow(0))');
applies_a_row();
status_becomes(qr/^t\|Subscription "subscriber": The last changes of table public.t were not merged/, 'with a table that is not plain');
$subscriber->query('ALTER TABLE t DROP CONSTRAINT users, ADD CHECK (n > 0)');
applies_a_row() for 1 .. 2;
status_becomes($all_is_well, 'and once it is');

$subscriber->query('ALTER ROLE CURRENT_USER SET pg_headway.apply_workers = 0');
$subscriber->backlog('SELECT');
$subscriber->wait_until('SELECT pid IS NOT NULL FROM pg_stat_subscription');
applies_a_row();
$subscriber->query('ALTER ROLE CURRENT_USER RESET ALL');
status_becomes(qr/^f\|.*"pg_headway.apply_workers" is 0 for it/, "with a setting of the subscription's owner");

$subscriber->query('ALTER SUBSCRIPTION subscriber DISABLE');
status_becomes(qr/^f\|Subscription "subscriber": It is disabled\.$/, 'when it is disabled');

{
	my $postmaster = (split /\n/, PostgreSQL::Test::Utils::slurp_file($publisher->data_dir . '/postmaster.pid'))[0];
	kill 'STOP', $postmaster or die "could not stop the publisher: $!";
	$subscriber->query('ALTER SUBSCRIPTION subscriber ENABLE');
	status_becomes(qr/^f\|.*is connecting to the publisher/, 'while the publisher does not answer');
	kill 'CONT', $postmaster;
}

$subscriber->set('pg_headway.debug_force_apply_pool' => 'on', 'pg_headway.apply_workers' => 1);
status_becomes($all_is_well, 'and once it has');
{
	my $user = $subscriber->background_psql('postgres');
	$user->query_safe('BEGIN; ALTER SUBSCRIPTION subscriber SET (disable_on_error = off)');
	$publisher->query('INSERT INTO t VALUES (1)');
	status_becomes(qr/^t\|.*its workers did not start/, 'when an open transaction keeps workers from starting');
	$user->quit;
}

$subscriber->configure(
	track_commit_timestamp => 'on',
	wal_retrieve_retry_interval => '1h',
	'pg_headway.debug_force_apply_pool' => 'off');
$subscriber->restart;
status_becomes(qr/^t\|.*"track_commit_timestamp" gives each its own time/, 'with commit timestamps');
$publisher->query('INSERT INTO t VALUES (-1)');
status_becomes(qr/^f\|Subscription "subscriber": Its apply worker has failed/, 'when a row cannot be applied');

$subscriber->stop;
$subscriber->set_standby_mode;
$subscriber->start;
status_becomes(qr/^f\|.*when this standby is promoted/, 'on a standby');

done_testing();
