#!/usr/bin/env perl
# Prints core_hooks.patch with the work tree's edits folded into its commits:
#
#   fold.pl PATCH PRISTINE_TREE WORK_TREE [COMMIT_NUMBER]
#
# Each file is held as every line that it has in any commit, in order, with the
# commits that add and remove that line.  An edit changes only that list, so it
# cannot conflict, and the last commit always gives the work tree.
use strict;
use warnings FATAL => 'all';

use File::Basename qw(dirname);
use File::Path     qw(make_path);
use File::Temp     qw(tempdir);
use List::Util     qw(first max uniq);

my ($patch, $pristine, $work, $chosen) = @ARGV;
my $scratch = tempdir(CLEANUP => 1);

sub read_lines
{
	my ($path) = @_;
	return () unless -e $path;
	open my $file, '<', $path or die "could not read $path: $!\n";
	my @lines = <$file>;
	close $file;
	return @lines;
}

sub write_lines
{
	my ($path, @lines) = @_;
	make_path(dirname $path);
	open my $file, '>', $path or die "could not write $path: $!\n";
	print {$file} @lines;
	close $file or die "could not write $path: $!\n";
	return $path;
}

# The output of diff, which exits with 1 if there is any.
sub diff
{
	my @arguments = @_;
	local $ENV{LC_ALL} = 'C';
	open my $pipe, '-|', 'diff', @arguments or die "could not run diff: $!\n";
	my @output = <$pipe>;
	close $pipe or $? == 1 << 8 or die "diff @arguments failed\n";
	return @output;
}

# The indexes of the lines that the file has after a commit; 0 stands for stock.
sub present_after
{
	my ($lines, $commit) = @_;
	return grep { $lines->[$_]{added} <= $commit && ($lines->[$_]{removed} // $commit + 1) > $commit } 0 .. $#$lines;
}

sub text_after
{
	my ($lines, $commit) = @_;
	return map { $lines->[$_]{text} } present_after($lines, $commit);
}

# How the file at a path differs from the lines after a commit, last edit first.
# An edit has the lines that it removes, and its new text with the index for that.
sub edits
{
	my ($lines, $commit, $path) = @_;
	my @present = present_after($lines, $commit);
	my @text = read_lines($path);
	my @changes = diff('-N', '--unchanged-group-format=', "--changed-group-format=%df %dn %dF %dN\n",
		write_lines("$scratch/old", text_after($lines, $commit)), $path);
	my @edits;
	for (reverse @changes)
	{
		my ($old, $old_count, $new, $new_count) = split;
		push @edits,
		  { removes => [ @$lines[ @present[ $old - 1 .. $old + $old_count - 2 ] ] ],
			text => [ @text[ $new - 1 .. $new + $new_count - 2 ] ],
			at => $present[ $old + $old_count - 1 ] // scalar @$lines,
			line_number => $new };
	}
	return @edits;
}

sub record_edit
{
	my ($lines, $edit, $commit) = @_;
	$_->{removed} = $commit for @{ $edit->{removes} };
	splice @$lines, $edit->{at}, 0, map { +{ text => $_, added => $commit } } @{ $edit->{text} };
	return;
}

my (%files, @messages, %commit_of_name);

sub lines_of
{
	my ($path) = @_;
	return $files{$path} //= [ map { +{ text => $_, added => 0 } } read_lines("$pristine/$path") ];
}

sub hook_names
{
	my @text = @_;
	return map { /\w*(?:_hooks?|_HOOK)\w*/g } @text;
}

sub read_series
{
	for my $mail (split /^(?=From [[:xdigit:]]{40} )/m, join '', read_lines($patch))
	{
		my ($message, $diffs) = split /^---\n/m, $mail, 2;
		my @paths = uniq(($diffs // '') =~ m{^(?:\+\+\+ b|--- a)/(\S+)}mg);
		my $commit = push @messages, $message;
		next unless @paths;

		write_lines("$scratch/tree/$_", text_after(lines_of($_), $commit - 1)) for @paths;
		system(qw(patch -p1 --silent --batch --fuzz=0 -d), "$scratch/tree", '-i', write_lines("$scratch/mail", $diffs)) == 0
		  or die "commit $commit of $patch does not apply\n";
		for my $path (@paths)
		{
			record_edit($files{$path}, $_, $commit) for edits($files{$path}, $commit - 1, "$scratch/tree/$path");
		}
		$commit_of_name{$_} //= $commit for hook_names($diffs =~ /^\+(.*)/mg);
	}
	return;
}

# The latest commit that has added or removed one of these lines, if any has.
sub latest_commit
{
	my @lines = @_;
	return max(0, map { $_->{removed} // $_->{added} } @lines);
}

# An edit goes to the commit whose lines it replaces or whose hooks it names,
# else to the one with the nearest change in the file, else to the last.
sub commit_for
{
	my ($lines, $edit) = @_;
	my @nearest_first = sort { abs($a + 0.5 - $edit->{at}) <=> abs($b + 0.5 - $edit->{at}) } 0 .. $#$lines;
	return
		 $chosen
	  || max(latest_commit(@{ $edit->{removes} }), map { $commit_of_name{$_} // 0 } hook_names(@{ $edit->{text} }))
	  || (first { $_ } map { latest_commit($lines->[$_]) } @nearest_first)
	  || scalar @messages;
}

sub fold_edits
{
	my @changed = map { m{^Files \Q$pristine\E/(.*) and } } diff(qw(-rqN -x *.orig -x *.rej -x *~), $pristine, $work);
	for my $path (sort(uniq(@changed, keys %files)))
	{
		my $lines = lines_of($path);
		for my $edit (edits($lines, scalar @messages, "$work/$path"))
		{
			my $commit = commit_for($lines, $edit);
			record_edit($lines, $edit, $commit);
			printf {*STDERR} "%s:%d goes into commit %d, %s\n", $path, $edit->{line_number}, $commit,
			  $messages[ $commit - 1 ] =~ /^Subject: (?:\[.*?\] )?(.*)/m;
		}
	}
	return;
}

sub print_series
{
	for my $commit (1 .. @messages)
	{
		my $number = sprintf '%02d/%02d', $commit, scalar @messages;
		print $messages[ $commit - 1 ] =~ s/^Subject: \K(\[PATCH.*?\] )?/[PATCH $number] /mr, "---\n";
		for my $path (sort keys %files)
		{
			next unless first { $_->{added} == $commit || ($_->{removed} // 0) == $commit } @{ $files{$path} };
			my ($old, $new) = map { [ text_after($files{$path}, $_) ] } $commit - 1, $commit;
			print diff('-up',
				'--label' => @$old ? "a/$path" : '/dev/null',
				'--label' => @$new ? "b/$path" : '/dev/null',
				write_lines("$scratch/old", @$old), write_lines("$scratch/new", @$new));
		}
		print "\n" if $commit < @messages;
	}
	return;
}

read_series();
die "INTO=$chosen names no commit of the patch; give a number from 1 to ${\ scalar @messages}\n"
  if length $chosen && !($chosen =~ /\A\d+\z/ && $chosen >= 1 && $chosen <= @messages);
fold_edits();
print_series();
