#!/usr/bin/env bash
# Two hosts on one machine: network namespaces joined by a veth pair, each with a host name and a
# working folder of its own. The second one's data is slow. Needs root and iproute2.
set -euo pipefail
python=$(realpath -s "${PYTHON:-.venv/bin/python}")
folder=$(mktemp -d)
name=perfkit$$
trap 'ip netns del "${name}a"; ip netns del "${name}b"; rm -rf "$folder"' EXIT

cat > "$folder/train.py" <<'PY'
import time

import torch
from accelerate import Accelerator

import accelerate_perfkit

accelerator = Accelerator(cpu=True)
accelerate_perfkit.attach(accelerator)


def collate(samples):
    time.sleep(0.04 * accelerator.process_index)
    return torch.stack(samples)


model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
loader = torch.utils.data.DataLoader(torch.randn(200 * 256, 256), 256, collate_fn=collate)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
for batch in loader:
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()
accelerator.end_training()
PY

ip netns add "${name}a"
ip netns add "${name}b"
ip link add eth0 netns "${name}a" type veth peer name eth0 netns "${name}b"
rank=0
ranks=()
for host in a b; do
  ip -n "$name$host" address add "192.0.2.$((rank + 1))/24" dev eth0
  ip -n "$name$host" link set eth0 up
  ip -n "$name$host" link set lo up
  mkdir "$folder/$host"
  env -C "$folder/$host" RANK=$rank LOCAL_RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 OMP_NUM_THREADS=1 \
    MASTER_ADDR=192.0.2.1 MASTER_PORT=29500 GLOO_SOCKET_IFNAME=eth0 \
    ip netns exec "$name$host" unshare --uts \
    sh -c 'hostname "$1" && exec timeout 180 "$2" ../train.py' - "host-$host" "$python" \
    > "$folder/$host.log" 2>&1 &
  ranks+=($!)
  rank=$((rank + 1))
done
for pid in "${ranks[@]}"; do
  wait "$pid" || { cat "$folder"/*.log; exit 1; }
done

rm -r "$folder/b"
cd "$folder/a"
ls perfkit_runs/*
"$python" -m perfkit report perfkit_runs
