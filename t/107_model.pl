# Spin explores every state of t/model/early_send.pml.
use strict;
use warnings FATAL => 'all';

use Cwd qw(abs_path);
use IPC::Run;
use PostgreSQL::Test::Utils;
use Test::More;

my $model = abs_path('t/model/early_send.pml');

sub verdict
{
	my @switches = @_;
	my $directory = PostgreSQL::Test::Utils::tempdir();
	my $output;
	for my $command ([ 'spin', @switches, '-a', $model ], [qw(gcc -O1 -w -DSAFETY -o pan pan.c)], [qw(timeout 300 ./pan -m1000000)])
	{
		IPC::Run::run($command, '>&' => \$output, init => sub { chdir $directory or die $! })
		  or die "@$command failed: $output";
	}
	note $output =~ /^(.*states, stored.*)$/m;
	return $output;
}

my $whole = verdict();
like($whole, qr/errors: 0/, 'the protocol keeps its promises');
unlike($whole, qr/Search not completed|max search depth too small/, 'in every state');
like(verdict('-DNO_LIMIT'), qr/assertion violated .*replayed/, 'without the limit, a standby replays what was lost');
like(verdict('-DNO_FENCE'), qr/assertion violated .*length/, 'without the fence, an election loses a commit');

done_testing();
