#!/usr/bin/perl
# Runs the workloads in bench/workloads: bench.pl demo|bench RESULTS_DIR
use strict;
use warnings FATAL => 'all';

use FindBin;
use Headway::Bench;

exit Headway::Bench::main("$FindBin::Bin/workloads", @ARGV);
