# Links a node to the main one: SHELL_PID PORT OTHER_NODES SECONDS MAIN_ADDRESS FIRST_SERVICE. The main node has no
# MAIN_ADDRESS, and gives up on the others after SECONDS. link.py does the same.
#
# Once all nodes are linked, it prints a process id and the main node's address, and exits. That
# process sends the shell SIGALRM if a link breaks. On the main node it ends when all others have
# succeeded. On another, SIGALRM has it say that its node has, and SIGXCPU or SIGXFSZ has it leave
# with a last word, for which the main node's shell gets that signal.
#
# With services, each node then says its index and is told their addresses, which it prints first.
# The main node watches their links in a second process, for which nobody waits.
use IO::Select;
use IO::Socket::INET;

($shell, $port, $others, $seconds, $main) = @ARGV;
$token = $ENV{OPWEAVE_JOB_TOKEN};

sub detach {
    $pid = fork // exit 1;
    if ($pid) { print "$pid @_"; exit }
    close STDOUT;
}

sub broken { kill $_[0] ? 20 + $_[0] : 14, $shell; exit }

if ($main) {
    select undef, undef, undef, 0.2 until $link = IO::Socket::INET->new(PeerAddr => $main, PeerPort => $port, Timeout => 5);
    print $link $token;
    sysread $link, $_, 1 or exit 1;
    print $link $ENV{PET_NODE_RANK}; # services
    print scalar <$link> // exit 1; # services
    $SIG{ALRM} = sub { print $link 0; sysread $link, $_, 1; exit };
    $SIG{XCPU} = sub { print $link 4; exit };
    $SIG{XFSZ} = sub { print $link 5; exit };
    detach $main;
    sysread $link, $_, 1;
    broken;
}
alarm $seconds;
$server = IO::Socket::INET->new(LocalPort => $port, Listen => 1024, ReuseAddr => 1) or exit 1;
# Links inherit these. A caller that says nothing must not hold up the others. Probes after a minute
# (TCP_KEEPIDLE) find a lost host, and keep the VPC from forgetting a link.
setsockopt $server, SOL_SOCKET, SO_RCVTIMEO, pack "l!l!", 5, 0;
setsockopt $server, SOL_SOCKET, SO_KEEPALIVE, 1;
setsockopt $server, 6, 4, 60;
$links = IO::Select->new;
while ($links->count < $others) {
    $link = $server->accept or next;
    $links->add($link) if sysread $link, $_, 99 and $_ eq $token;
}
close $server;
$SIG{PIPE} = "IGNORE";
print $_ 1 for $links->handles;
for $node ($links->handles) { sysread $node, $_, 9 or exit 1; $gang[$_] = $node } # services
@services = splice @gang, $ARGV[5]; # services
print $_ join(" ", map $_->peerhost, @services) . "\n" for STDOUT, $links->handles; # services
detach $link->sockhost;
$links->remove($_), close $_ for (fork // broken) ? @services : @gang[1 .. $#gang]; # services
while ($links->count) {
    for $link ($links->can_read) {
        sysread $link, $_, 1 or broken;
        broken $_ if $_;
        $links->remove($link);
        close $link;
    }
}
