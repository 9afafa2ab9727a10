# Uses every command and flag of release 0.1, and checks exit codes and the data on stdout.
set -euxo pipefail

# exits CODE COMMAND...
exits() {
  local code=0
  "${@:2}" || code=$?
  [ "$code" = "$1" ]
}

# has TEXT...: stdin holds each, whatever its layout.
has() {
  local text
  text=$(tr -d ' \n')
  for part in "$@"; do [[ $text == *"$part"* ]]; done
}

# Running a job.
mkdir work
export CUDA_VISIBLE_DEVICES=4,5 HIDDEN=hush
opweave run -n 2 --on local --name all --cpus 0.1 --memory 1MiB --gpus 1 --workdir work --env SAID=a=b \
  --secret-env HIDDEN --retries 1 --timeout 10m --pending-timeout 10m --grace 1s -- \
  sh -c 'echo $RANK/$WORLD_SIZE,$LOCAL_RANK/$LOCAL_WORLD_SIZE,$ROLE_NAME/$ROLE_RANK,$SAID,$HIDDEN,${PWD##*/}' |
  has '[0]0/2,0/2,worker/0,a=b,hush,work' '[1]1/2,1/2,worker/1,a=b,hush,work'
opweave run --replicas 1 -- printenv MASTER_ADDR MASTER_PORT PET_NNODES PET_NODE_RANK PET_MASTER_ADDR PET_MASTER_PORT \
  OPWEAVE_JOB_ID OPWEAVE_ATTEMPT OPWEAVE_PORT OPWEAVE_RESULT_FILE >/dev/null
opweave run -- sh -c '[ -n "$OPWEAVE_JOB_TOKEN" ]'
opweave run -n 2 -- opweave run --join -n 2 -- sh -c 'echo "<$RANK/$WORLD_SIZE>"' | has '<0/4>' '<3/4>'
opweave run --dry-run -- touch made | has touch
[ ! -e made ]
printf '[[role]]\ncommand = ["echo", "filed"]\n' >job.toml
[ "$(opweave run job.toml)" = filed ]
[ "$(opweave run - <job.toml)" = filed ]

exits 3 opweave run --name three -n 2 -- sh -c '[ $RANK = 0 ] || exit 3'
exits 137 opweave run -- sh -c 'kill -9 $$'
exits 7 opweave run -- sh -c 'echo 7 why >"$OPWEAVE_RESULT_FILE"'
exits 124 opweave run --timeout 1s -- sleep 600
exits 1 opweave run --memory 1000TiB -- true
exits 2 opweave run --queue 'gpu-*' -- true
exits 2 opweave run --on local --image trainer -- true
exits 2 opweave run --on local --instance-type p4d.24xlarge -- true

# Coming back to one.
opweave status three --json | has '"name":"three"' '"queue":"local"' '"attempt":1' '"state":"failed"' \
  '"reason":"exited"' '"exit_code":3' '"failed_rank":1' '"message":'
exits 3 opweave wait three
opweave logs all --rank 1 --follow | has '1/2,1/2'
opweave logs all -f | has '[0]0/2'
id=$(opweave run --detach --name left --timeout 1m -- sleep 600)
[[ $id == local://left-* ]]
opweave status "$id"
opweave cancel "$id" --grace 1s
exits 130 opweave wait "$id"
opweave list --on local --json | has "\"id\":\"$id\"" '"state":"cancelled"' '"state":"succeeded"'
opweave list | has "$id"
opweave remove "$id"
exits 2 opweave status "$id"
OPWEAVE_STATE_DIR=$PWD/elsewhere opweave list --json | has '[]'

# Queues.
cat >queues.json <<'END'
[{"name": "gpu-a", "region": "r1", "environments": [{"name": "a", "max_vcpus": 64,
  "instance_types": [{"name": "big", "vcpus": 8, "memory_mib": 4096, "gpus": 2, "devices": {"efa": 1}}]}]}]
END
for order in soonest free-capacity utilization backlog priority name; do
  opweave queues 'gpu-?' --from queues.json --region r1 -n 2 --cpus 8 --memory 4Gi --gpus 2 --device efa=1 \
    --instance-type big --order-by $order --json | opweave queues --from - --replicas 8 | has gpu-a
done
exits 1 opweave queues --from queues.json --gpus 3
opweave queues --on local --json | has '"name":"local"'

# Planning.
for schedule in gpipe 1f1b interleaved-1f1b looped-bfs zero-bubble interleaved-zero-bubble zero-bubble-v dualpipe-v; do
  opweave pipeline $schedule --ranks 2 --microbatches 4 --transport nccl | opweave plan - --json | opweave check -
done
opweave pipeline interleaved-zero-bubble --ranks 2 --microbatches 4 --chunks 2 --transport host --latency 0.5 \
  --memory-limit 99 --forward-cost 1,2,2,1 --input-cost 2 --weight-cost 1 --memory 2 --weight-memory 1 >graph.json
opweave plan graph.json --reorder --effort 0.1 --json --svg plan.svg --trace trace.json --csv plan.csv >plan.json
has '"makespan":' '"lower_bound":' '"schedule":' '"op":"compute"' <plan.json
has '<svg' <plan.svg
has '"ph":' <trace.json
opweave check plan.csv
opweave plan plan.json --csv - --csv-format compute_comms | has SEND_F
opweave plan plan.json --csv - --csv-format compute_only | has 0F0
opweave pipeline gpipe --ranks 1 --microbatches 1 --backward-cost 4 | opweave plan - --json | opweave check - --json |
  has '"ok":true' '"makespan":5' '"message":'
echo '{"tasks": [{"name": "a", "actor": "A", "inputs": ["b"]}, {"name": "b", "actor": "B", "inputs": ["a"]}]}' |
  exits 1 opweave plan -
echo '{"version": 999, "tasks": []}' | exits 2 opweave plan -

# Executing.
opweave run -n 2 -- opweave ping --bytes 1KiB --rounds 5 --json |
  has '"peer":1' '"transport":"shm"' '"bytes":1024' '"rounds":5' '"p50_us":' '"p99_us":'
OPWEAVE_HOST_TRANSPORT=tcp opweave run -n 2 -- opweave ping --rounds 5 --json | has '"transport":"tcp"'

for shell in bash zsh fish elvish powershell; do opweave completions $shell | has pending-timeout; done
opweave --version | has opweave
