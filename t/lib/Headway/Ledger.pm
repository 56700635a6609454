
=pod

=head1 NAME

Headway::Ledger - commits rows, and checks that the acknowledged ones survive

=head1 METHODS

=over

=cut

package Headway::Ledger;

use strict;
use warnings FATAL => 'all';

use Carp;
use Headway::Wait;
use IPC::Run;
use PostgreSQL::Test::Utils;

=item Headway::Ledger->new($node, accounts => 2000)

Creates the tables C<ledger_accounts> (about 55 rows a page) and
C<ledger_entries>. With C<< create => 0 >> they are taken to exist.

=cut

sub new
{
	my ($class, $node, %options) = @_;
	my $self = bless {
		accounts => $options{accounts} // 2000,
		file => PostgreSQL::Test::Utils::tempdir() . '/acknowledged',
		runs => 0
	}, $class;
	append_to_file($self->{file}, '');
	$self->create_tables($node, rows => 1) if $options{create} // 1;
	return $self;
}

=item $ledger->create_tables($node)

Creates the tables empty, as a subscriber needs them.

=cut

sub create_tables
{
	my ($self, $node, %options) = @_;
	my $accounts = $options{rows} ? $self->{accounts} : 0;
	$node->safe_psql(
		'postgres', qq{
		CREATE TABLE ledger_accounts (
			account int PRIMARY KEY, filler text, balance bigint);
		CREATE TABLE ledger_entries (
			run int, client int, entry int, account int,
			PRIMARY KEY (run, client, entry));
		INSERT INTO ledger_accounts
			SELECT i, repeat(md5(i::text), 3), 0 FROM generate_series(1, $accounts) i});
	return;
}

=item $ledger->start($node, clients => 4, options => '-c synchronous_commit=remote_apply')

Starts clients, which commit until C<stop> or until they lose the server.

=cut

sub start
{
	my ($self, $node, %options) = @_;
	croak 'the ledger is running already' if $self->{clients};
	local $ENV{PGOPTIONS} = $options{options} // '';
	$self->{clients} = IPC::Run::start(
		[
			"$ENV{RIG_DIR}/ledger", $node->connstr('postgres'),
			++$self->{runs}, $options{clients} // 4,
			$self->{accounts}
		],
		'>>' => $self->{file});
	return;
}

=item $ledger->acknowledged

The number of commits acknowledged so far, over all runs.

=cut

sub acknowledged
{
	my ($self) = @_;
	return slurp_file($self->{file}) =~ tr/\n//;
}

=item $ledger->wait_for_commits($count)

Returns once that many more have been acknowledged.

=cut

sub wait_for_commits
{
	my ($self, $count) = @_;
	my $goal = $self->acknowledged + $count;
	wait_for(
		"$count commits",
		sub {
			return 1 if $self->acknowledged >= $goal;
			croak 'the ledger lost its server' unless $self->is_running;
			return 0;
		});
	return;
}

=item $ledger->is_running

Whether any client still has its connection.

=cut

sub is_running
{
	my ($self) = @_;
	return 0 unless $self->{clients} && $self->{clients}->pumpable;
	$self->{clients}->reap_nb;
	return $self->{clients}->pumpable;
}

=item $ledger->stop(errors_ok => 0)

Ends the clients. A transaction that was in flight may still commit. Dies if
a statement failed with an ERROR, unless that was expected.

=cut

sub stop
{
	my ($self, %options) = @_;
	my $running = $self->is_running;
	my $clients = delete $self->{clients} or return;
	$clients->signal('TERM') if $running;
	$clients->finish;
	my $status = $clients->full_result(0);
	croak "a ledger client failed (status $status); see the test's log"
	  unless $status == 0 || $status == 15 || $options{errors_ok};
	return;
}

=item $ledger->wait_until_settled($node)

After C<stop>, waits until no transaction of the clients' is in flight.

=cut

sub wait_until_settled
{
	my ($self, $node) = @_;
	$node->wait_until("SELECT count(*) = 0 FROM pg_stat_activity WHERE query LIKE 'WITH credit%'");
	return;
}

=item $ledger->problems($node, acknowledged => 1)

What is wrong on that node, or '': acknowledged entries that are missing, gaps
in a client's entries, balances that disagree with the entries. With
C<< acknowledged => 0 >> the node may lag, and only has to be consistent.

=cut

sub problems
{
	my ($self, $node, %options) = @_;
	my %last_acknowledged;
	if ($options{acknowledged} // 1)
	{
		my $lines = slurp_file($self->{file});
		$last_acknowledged{$1} = $2 while $lines =~ /^(\d+ \d+) (\d+)\n/mg;
	}

	my ($failed, $rows, $errors) = $node->psql(
		'postgres', qq{
		BEGIN ISOLATION LEVEL REPEATABLE READ;
		SELECT count(*) FROM ledger_accounts a
			FULL JOIN generate_series(1, $self->{accounts}) account USING (account)
			FULL JOIN (SELECT account, sum(entry) FROM ledger_entries GROUP BY 1) e USING (account)
			WHERE balance IS DISTINCT FROM coalesce(sum, 0)
				OR filler IS DISTINCT FROM repeat(md5(account::text), 3);
		SELECT run || ' ' || client, max(entry), count(*) FROM ledger_entries GROUP BY 1});
	return "the ledger is unreadable: $errors" if $failed;

	my ($wrong_accounts, @clients) = split /\n/, $rows;
	my (@problems, %last_found);
	push @problems, "$wrong_accounts accounts are wrong" if $wrong_accounts;
	for (@clients)
	{
		my ($client, $last, $count) = split /\|/;
		$last_found{$client} = $last;
		push @problems, "client $client has $count rows for $last entries"
		  if $count != $last;
	}
	for my $client (sort keys %last_acknowledged)
	{
		my $lost = $last_acknowledged{$client} - ($last_found{$client} // 0);
		push @problems, "client $client lost $lost acknowledged commits"
		  if $lost > 0;
	}
	return join '; ', @problems;
}

=back

=cut

1;
