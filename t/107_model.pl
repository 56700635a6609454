# Spin explores every state of t/model/early_send.pml, and finds the fault that
# each protection prevents once that is taken out.
use strict;
use warnings FATAL => 'all';

use Cwd qw(abs_path);
use IPC::Run;
use PostgreSQL::Test::Utils;
use Test::More;

my $model = abs_path('t/model/early_send.pml');

# Takes the model's macros.  Returns the assertion that fails, or 'nothing'.
sub what_breaks
{
	my @macros = @_;
	my $directory = PostgreSQL::Test::Utils::tempdir();
	my $output;
	for my $command (
		[ 'spin', (map { "-D$_" } @macros), '-a', $model ],
		[qw(gcc -O1 -w -DSAFETY -DNOREDUCE -o pan pan.c)],
		[ "$directory/pan", qw(-m10000 -n) ])
	{
		IPC::Run::run($command, '>&' => \$output, init => sub { chdir $directory or die $! })
		  or die "@$command failed: $output";
	}
	note $output =~ /^(.*states, stored.*)$/m;
	return $1 if $output =~ /assertion violated (\w+)/;
	return $output =~ /errors: 0/ && $output !~ /Search not completed|max search depth too small/ ? 'nothing' : $output;
}

is(what_breaks(), 'nothing', 'the protocol keeps its promises in every state');
is(what_breaks('LEAD=2', $ENV{FULL_RUN} ? () : 'CUTS=0'), 'nothing', 'also with a longer lead');

for (
	[ 'setting unconfirmed WAL aside', qw(can_follow|rewind_is_sound NO_SETTING_ASIDE) ],
	[ 'doubting a history in the archive', qw(can_follow|election_keeps_commits NO_DOUBT_OF_HISTORY CUTS=0) ],
	[ 'the bound on the lead', qw(can_follow|election_keeps_commits NO_LEAD CUTS=0) ],
	[ 'padding', qw(election_keeps_commits NO_PADDING CUTS=0) ],
	[ 'padding at a promotion', qw(election_keeps_commits NO_PADDING_AT_PROMOTION CUTS=0) ],
	[ 'cutting the tail at a difference', qw(one_history NO_CUTTING LEAD=2 CUTS=0) ],
	[ 'doubting WAL before a fork', qw(can_follow NO_DOUBT_BEFORE_FORK) ],
	[ 'catch-up only from more WAL', qw(election_keeps_commits NO_LENGTH_CHECK) ],
	[ 'refusing to replace confirmed WAL', qw(can_follow|rewind_is_sound NO_REFUSAL LEAD=2 CUTS=0) ],
	[ 'hanging up on followers', qw(can_follow NO_HANG_UP) ],
	[ 'the shared position', qw(rewind_is_sound NO_SHARED_POSITION) ],
	[ "the shared position of the source's history", qw(rewind_is_sound NO_SOURCE_HISTORY) ])
{
	my ($protection, $assertion, @macros) = @$_;
	like(what_breaks(@macros), qr/^($assertion)$/, "without $protection, it does not");
}

done_testing();
