# A Headway::Node that Patroni runs, on the disk model, with every feature on.
package Headway::Patroni;

use strict;
use warnings FATAL => 'all';

use parent 'Headway::Node';

use Headway::FailoverTool qw(all_features);
use JSON::PP;
use PostgreSQL::Test::Utils;

my @members;

END
{
	local $?;
	$_->kill_all for @members;
}

# Only the programs that write the data directory go on the model.
sub _on_disk_wrapper
{
	my ($self, $program) = @_;
	my $wrapper = "$ENV{REAL_DISK_DIR}/" . $self->name . "-$program";
	my $environment = $self->on_disk(
		sub {
			join ' ', map { "$_='$ENV{$_}'" } qw(LD_PRELOAD DISK_MODEL_ROOT DISK_MODEL_STATE);
		});
	my ($programs) = run_command([qw(pg_config --bindir)]);
	append_to_file($wrapper, qq{#!/bin/sh\n$environment exec '$programs/$program' "\$@"\n});
	chmod 0755, $wrapper;
	return $wrapper;
}

sub new
{
	my ($class, $name, $etcd_address) = @_;
	my $self = $class->SUPER::new($name, disk => { power_cuts => 1, sync_ms => 1 });
	push @members, $self;
	mkdir $self->data_dir, 0700;

	my $address = '127.0.0.1:' . $self->port;
	my $api_address = '127.0.0.1:' . PostgreSQL::Test::Cluster::get_free_port();
	my $true = JSON::PP::true;

	# JSON is YAML too.
	append_to_file(
		$self->configuration,
		encode_json(
			{
				scope => 'headway',
				name => $name,
				etcd3 => { host => $etcd_address },
				restapi => { listen => $api_address, connect_address => $api_address },
				watchdog => { mode => 'off' },
				bootstrap => {
					initdb => [ 'data-checksums', { encoding => 'UTF8' } ],
					dcs => {
						ttl => 20,
						loop_wait => 1,
						retry_timeout => 5,
						synchronous_mode => $true,
						synchronous_mode_strict => $true,
						postgresql => {
							use_pg_rewind => $true,
							parameters => { all_features() }
						}
					}
				},
				postgresql => {
					listen => $address,
					connect_address => $address,
					data_dir => $self->data_dir,
					pgpass => $self->basedir . '/pgpass',
					bin_name => { map { $_ => $self->_on_disk_wrapper($_) } qw(postgres pg_rewind) },
					basebackup => [ { checkpoint => 'fast' } ],
					parameters => { unix_socket_directories => $self->host },
					pg_hba => [ 'local all all trust', map { "host $_ all 127.0.0.1/32 trust" } qw(all replication) ],
					authentication => {
						superuser => { username => scalar getpwuid($<) },
						replication => { username => 'replicator' },
						rewind => { username => 'rewinder' }
					}
				}
			}));
	return $self;
}

sub configuration
{
	my ($self) = @_;
	return $self->basedir . '/patroni.yml';
}

# Starts Patroni, whose log and the server's are the node's.
sub start
{
	my ($self) = @_;
	local %ENV = %ENV;
	delete @ENV{qw(PGHOST PGPORT PGDATABASE PGAPPNAME)};
	$self->{_patroni} =
	  IPC::Run::start([ 'patroni', $self->configuration ], '>>' => $self->logfile, '2>&1');
	return;
}

sub kill_all
{
	my ($self) = @_;
	if (my $patroni = delete $self->{_patroni})
	{
		$patroni->signal('KILL');
		$patroni->finish;
	}
	return $self->SUPER::kill_all;
}

# Patroni stops the server cleanly when it is asked to end.
sub stop
{
	my ($self) = @_;
	my $patroni = delete $self->{_patroni} or return 1;
	$patroni->signal('TERM');
	$patroni->finish;
	return !-e $self->data_dir . '/postmaster.pid';
}

1;
