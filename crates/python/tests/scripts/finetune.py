"""Fine-tunes a small Llama with FSDP2. With no mesh, it is plain PyTorch."""

import torch
import torch.distributed as dist
from reporting import ARGUMENTS, report
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import meshplan.torch

GLOBAL_BATCH = 12

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
)
model = LlamaForCausalLM(config)
batches = torch.randint(64, (3, GLOBAL_BATCH, 8))

if ARGUMENTS == ["reference"]:
    rank, share, shares, accumulation = 0, 0, 1, 1
else:
    meshes = meshplan.torch.init("hybrid", global_batch=GLOBAL_BATCH)
    for part in [*model.model.layers, model]:
        fully_shard(part, **meshes.fsdp_options())
    rank, share, shares = dist.get_rank(), meshes.data_rank, meshes.data_size
    accumulation = meshes.grad_accum

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
losses = []
for batch in batches:
    total = torch.zeros(())
    for tokens in batch[share::shares].chunk(accumulation):
        loss = model(tokens, labels=tokens).loss / accumulation
        loss.backward()
        total += loss.detach()
    optimizer.step()
    optimizer.zero_grad()
    if dist.is_initialized():
        dist.all_reduce(total)
    losses.append(total.item() / shares)

if dist.is_initialized():
    group = dist.get_process_group_ranks(meshes["dp_shard"].get_group())
    report(rank, {"losses": losses, "shard_group": group})
    dist.barrier()
    dist.destroy_process_group()
else:
    report(rank, {"losses": losses})
