# Runs on every node of a multi-node job. Comments and indents are stripped before it is sent.
#
# Batch stops all nodes when the main one exits, and does nothing when another one dies. So each
# other node reports its exit code to the main one, which stays until all have succeeded and leaves
# as soon as one fails. A shell cannot listen on a port, so that takes perl or python3.
export RANK="$AWS_BATCH_JOB_NODE_INDEX"
export PET_NODE_RANK="$RANK" ROLE_RANK=$((RANK - OPWEAVE_NODE_FIRST_RANK))
# The main node is not told its own address, but its host name leads there.
export MASTER_ADDR="${AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS:-${HOSTNAME:-$(cat /proc/sys/kernel/hostname)}}"
export PET_MASTER_ADDR="$MASTER_ADDR"
ow_port=${OPWEAVE_NODE_PORT:-29498} ow_stay=$OPWEAVE_NODE_STAY ow_command=$OPWEAVE_COMMAND ow_stop=
unset OPWEAVE_NODE_PORT OPWEAVE_NODE_STAY OPWEAVE_NODE_FIRST_RANK OPWEAVE_COMMAND

# `ow_link hear PORT COUNT` succeeds after COUNT reports of 0, and exits with 9 at any other.
# `ow_link tell PORT CODE` sends one report.
if PERL_BADLANG=0 perl -MIO::Socket::INET -e1 2>/dev/null; then
  ow_link() {
    PERL_BADLANG=0 exec perl -MIO::Socket::INET -e '
      ($m,$p,$n)=@ARGV;$t=$ENV{OPWEAVE_JOB_TOKEN};
      if($m eq "tell"){$c=IO::Socket::INET->new(PeerAddr=>$ENV{MASTER_ADDR},PeerPort=>$p,Timeout=>5)or exit 1;print $c "$t $n\n";exit}
      $s=IO::Socket::INET->new(LocalPort=>$p,Listen=>1024,ReuseAddr=>1)or exit 1;
      while($n){$c=$s->accept or next;setsockopt($c,SOL_SOCKET,SO_RCVTIMEO,pack("l!l!",5,0));sysread($c,$l,256);
      if($l=~/^\Q$t\E (\d+)$/){exit 9 if $1;$n--}$l=""}' "$@"
  }
elif python3 -Ic 1 2>/dev/null; then
  ow_link() {
    exec python3 -Ic 'import os,sys,socket as k
e=os.environ;t=e["OPWEAVE_JOB_TOKEN"].encode();p,n=map(int,sys.argv[2:]);k.setdefaulttimeout(5)
if sys.argv[1]=="tell":k.create_connection((e["MASTER_ADDR"],p)).sendall(b"%s %d\n"%(t,n));sys.exit()
s=k.socket();s.setsockopt(k.SOL_SOCKET,k.SO_REUSEADDR,1);s.bind(("",p));s.listen(1024)
while n:
	try:w=s.accept()[0].recv(256).split()
	except OSError:continue
	if w[:1]==[t]:n-=1;w[1:]==[b"0"]or sys.exit(9)' "$@"
  }
else
  eval "$ow_command"
fi

(eval "$ow_command") &
ow_worker=$!
trap 'ow_stop=1; kill $ow_worker 2>/dev/null; (sleep @GRACE@; kill -9 $ow_worker) >/dev/null 2>&1 &' TERM
if [ "$RANK" = 0 ]; then
  { (ow_link hear "$ow_port" $((WORLD_SIZE - 1))); [ $? != 9 ] || kill $$; } >/dev/null 2>&1 &
  ow_hearing=$!
fi
# A signal cuts `wait` short.
until wait $ow_worker; ow_code=$?; ! kill -0 $ow_worker; do :; done 2>/dev/null
[ -z "$ow_stop" ] || exit @STOPPED@

if [ "$RANK" = 0 ]; then
  [ $ow_code = 0 ] || exit $ow_code
  trap 'exit @STOPPED@' TERM
  trap 'exit 0' USR1
  (sleep "$ow_stay"; kill -USR1 $$) >/dev/null 2>&1 &
  wait $ow_hearing
  exit 0
fi
trap 'exit $ow_code' TERM
for ow_try in 1 2 3 4 5; do
  (ow_link tell "$ow_port" $ow_code) 2>/dev/null && break
  sleep 1
done
exit $ow_code
