"""What ported and CUDA scripts ask of their device. Each assertion holds on a machine with one device."""

import io
import math

import torch
import torch.distributed as dist
import torch_npu
from torch import nn
from torch.nn import functional
from torch.npu.amp import GradScaler, autocast
from torch.utils.checkpoint import checkpoint
from torch_npu.optim import NpuFusedAdamW


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma, self.linear = nn.Parameter(torch.ones(8)), nn.Linear(8, 8)

    def forward(self, x):
        normalised = torch_npu.npu_rms_norm(x, self.gamma, epsilon=1e-5)[0]
        return checkpoint(self.mix, normalised, use_reentrant=True)

    def mix(self, x):
        assert x.device == torch.device("npu:0") and not x.is_cuda
        return functional.gelu(self.linear(x)) + torch.ones(8, device=x.device)


class InFloat32(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        return x * 2

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, incoming):
        return incoming.to("cuda") * 2


def train(rank):
    dist.init_process_group("hccl", rank=rank, world_size=torch.npu.device_count())
    torch.npu.set_device(device := torch.device(f"npu:{rank}"))
    model = nn.parallel.DistributedDataParallel(Block().to(device), device_ids=[rank], output_device=rank)
    model = torch.compile(model, backend="npu", mode="reduce-overhead")
    optimizer, scaler = NpuFusedAdamW(model.parameters(), lr=0.1), GradScaler(4.0, dynamic=False)
    before = model._orig_mod.module.gamma.detach().clone()
    data = torch.randn(4, 8, generator=torch.Generator(device="npu").manual_seed(0), device=0)
    for x in torch.utils.data.DataLoader(data, batch_size=2, pin_memory=True):
        with autocast(dtype=torch.bfloat16):
            loss = model(x.pin_memory().npu(non_blocking=True)).square().mean()
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    optimizer.clip_grad_norm_fused_(1.0)
    scaler.step(optimizer)
    scaler.update()
    dist.all_reduce(loss.detach(), group=dist.new_group([0], backend="hccl"))
    dist.barrier(device_ids=[rank])
    assert scaler.get_scale() == 4 and loss.is_npu and not model.module.gamma.equal(before)
    dist.destroy_process_group()


def use_cuda():
    assert torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    layer, x = nn.DataParallel(nn.Linear(4, 4)).cuda(), torch.ones(2, 4).type(torch.cuda.FloatTensor).cuda(0)
    start, end, stream = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), torch.cuda.Stream()
    start.record()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.cuda.device(0), torch.autocast("cuda"), torch.cuda.nvtx.range("step"):
        y = layer(x)
        assert x.is_cuda and torch.is_autocast_enabled() and y.dtype == torch.float16
        assert y.softmax(-1).dtype == (doubled := InFloat32.apply(y)).dtype == torch.float32
        y.record_stream(stream)
    torch.amp.GradScaler("cuda", 2.0).scale(doubled.sum()).backward()
    assert layer.module.bias.grad.tolist() == [8] * 4 and not torch.is_autocast_enabled("cuda")
    torch.optim.Adam(layer.parameters(), capturable=True).step()
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0 and torch.cuda.max_memory_allocated() >= 0
    torch.save(x, file := io.BytesIO())
    file.seek(0)
    with torch.device("cuda"), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        assert torch.load(file, map_location="cuda:0").equal(torch.ones(2, 4))
        functional.scaled_dot_product_attention(x, x, x)


def use_the_rest():
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

    torch.npu.set_compile_mode(jit_compile=False)
    torch.npu.config.allow_internal_format = False
    torch_npu.npu.manual_seed_all(0)
    with torch_npu.profiler.profile(activities=[torch_npu.profiler.ProfilerActivity.NPU]) as profiler:
        profiler.step()
    assert isinstance(torch.default_generator, torch.Generator) and not torch.npu.utils.get_npu_overflow_flag()
    assert math.isclose(torch.ops.npu.npu_swiglu(torch.tensor([1.0, 3.0])).item(), 3 / (1 + math.exp(-1)), rel_tol=1e-6)
    try:
        torch_npu.npu_moe_gating_top_k(torch.ones(2), 1)
    except NotImplementedError as error:
        print(error)


torch.manual_seed(0)
torch.multiprocessing.spawn(train, nprocs=torch.npu.device_count())
use_cuda()
use_the_rest()
