"""Programs whose verdict a rule could be tempted to take from how their names are spelled.

Each runs on three ranks, after the prelude of docs/examples.md. It comes with the rule that it must give, or with None
if it is correct.
"""

GPU = "torch.cuda.set_device(rank)\n"
"""A program that starts with this runs on simulated GPUs."""

PROGRAMS = {
    "a rank guard inside another if": (
        "conditional-collective",
        """
verbose, chief = True, rank == 0
if verbose:
    if chief:
        if x.numel():
            dist.all_reduce(x)
dist.barrier()
""",
    ),
    "a rank guard around other ifs": (
        "conditional-collective",
        """
def report(values, every, count):
    if count % every == 0:
        if values is not None:
            dist.all_reduce(values)
for count in range(2):
    if rank == 0:
        report(x, every=2, count=count)
dist.barrier()
""",
    ),
    "a guard that returns early": (
        "conditional-collective",
        """
def save(wanted):
    if not wanted:
        return
    if rank != 0:
        return
    dist.all_reduce(x)
save(True)
dist.barrier()
""",
    ),
    "a break among other jumps": (
        "early-break",
        """
model, budget = DDP(net), 99
for number in range(5):
    if number > budget:
        break
    model(x).sum().backward()
    if rank == 1 and number == 2:
        break
dist.barrier()
""",
    ),
    "two metrics from two lines": (
        "different-lines",
        """
hits, misses = torch.ones(1), torch.full((1,), 2.0)
for number in range(3):
    found = (rank, number) != (1, 2)
    if found:
        dist.all_reduce(hits)
    if not found:
        dist.all_reduce(misses)
""",
    ),
    "a placeholder of zeros in a variable": (
        None,
        """
for number in range(3):
    found, zeros = (rank, number) != (1, 2), torch.zeros(1)
    if found:
        dist.all_reduce(torch.ones(1))
    if not found:
        dist.all_reduce(zeros)
""",
    ),
    "a placeholder of zeros in the call": (
        None,
        """
for number in range(3):
    found, hits = (rank, number) != (1, 2), torch.ones(1)
    if found:
        dist.all_reduce(hits)
    if not found:
        dist.all_reduce(torch.zeros_like(hits))
""",
    ),
    "a forward through .module in a helper": (
        "forward-bypasses-ddp",
        """
def predict(network, batch):
    return network(batch)
model = DDP(net)
step(sgd(model), predict(model.module, x))
""",
    ),
    "a forward through a method": (
        "forward-bypasses-ddp",
        """
class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = net
    def encode(self, batch):
        return self.layers(batch)
encoder = Encoder()
model = DDP(encoder)
step(sgd(model), encoder.encode(x))
""",
    ),
    "evaluation through .module": (
        None,
        """
model = DDP(net)
optimizer = sgd(model)
for number in range(3):
    step(optimizer, model(x + number))
    with torch.no_grad():
        model.module(x)
""",
    ),
    "a scheduler on one rank": (
        "different-learning-rates",
        """
model = DDP(net)
optimizer = sgd(model)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
for number in range(3):
    step(optimizer, model(x))
    if rank == 0:
        scheduler.step()
""",
    ),
    "a scheduler on every rank": (
        None,
        """
model = DDP(net)
optimizer = sgd(model)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
for number in range(3):
    step(optimizer, model(x))
    scheduler.step()
""",
    ),
    "an edit beside harmless calls": (
        "edited-in-place",
        """
def log(value):
    return value
model = DDP(net)
optimizer = sgd(model)
step(optimizer, model(x))
if rank == 0:
    log(x)
if rank == 0:
    net[0].weight.data.mul_(0.5)
step(optimizer, model(x))
""",
    ),
    "one seed for all ranks": (
        "same-data",
        """
model, start = DDP(net), 7
optimizer = sgd(model)
torch.manual_seed(start)
for number in range(4):
    step(optimizer, model(torch.randn(4, 2)))
""",
    ),
    "a seed for each rank": (
        None,
        """
model, start = DDP(net), 7
optimizer = sgd(model)
torch.manual_seed(start + rank)
for number in range(4):
    step(optimizer, model(torch.randn(4, 2)))
""",
    ),
    "a loader without a sampler beside one with": (
        "same-data",
        """
model = DDP(net)
optimizer = sgd(model)
held_out = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))
loader = DataLoader(data, batch_size=4)
for number, batch in enumerate(loader):
    step(optimizer, model(batch))
""",
    ),
    "a comm hook that reduces nothing": (
        "different-gradients",
        """
def keep(state, bucket):
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future
model = DDP(net)
model.register_comm_hook(None, keep)
optimizer = sgd(model)
for number in range(3):
    step(optimizer, model(x))
""",
    ),
    "a comm hook that averages": (
        None,
        """
def average(state, bucket):
    work = dist.all_reduce(bucket.buffer().div_(3), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])
model = DDP(net)
model.register_comm_hook(None, average)
optimizer = sgd(model)
for number in range(3):
    step(optimizer, model(x))
""",
    ),
    "torch's hook for local SGD": (
        None,
        """
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
model = DDP(net)
state = PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=1)
model.register_comm_hook(state, post_localSGD_hook)
optimizer = sgd(model)
for number in range(3):
    step(optimizer, model(x))
""",
    ),
    "a head outside DDP": (
        "outside-ddp",
        """
body, head = DDP(net), nn.Linear(2, 1)
optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()])
step(optimizer, head(body(x)))
""",
    ),
    "a layer added as an attribute": (
        "added-after-wrapping",
        """
model = DDP(net)
net.extra = nn.Linear(2, 2)
step(sgd(model), model(x))
""",
    ),
    "sys.exit in a handler": (
        "exception-in-cleanup",
        """
try:
    assert rank != 1, "bad shard"
    dist.all_reduce(x)
except AssertionError as error:
    dist.barrier()
    sys.exit(1)
""",
    ),
    "a handler that goes on": (
        "swallowed-exception",
        """
def note(error):
    return error
model = DDP(net)
try:
    model(x[:, :1] if rank == 1 else x).sum().backward()
except RuntimeError as error:
    dist.barrier()
    note(error)
""",
    ),
    "sys.exit with the result of a call": (
        "exit",
        """
def status():
    return 3
if rank == 1:
    sys.exit(status())
dist.barrier()
""",
    ),
    "a helper thread that sends later": (
        None,
        """
import threading
def later():
    time.sleep(0.6)
    dist.send(torch.ones(1), (rank + 1) % 3)
threading.Thread(target=later).start()
dist.recv(torch.ones(1), (rank - 1) % 3)
""",
    ),
    "a helper thread that never communicates": (
        "wait-cycle",
        """
import threading
def heartbeat(interval):
    while True:
        time.sleep(interval)
threading.Thread(target=heartbeat, args=(0.2,), daemon=True).start()
dist.recv(torch.ones(1), (rank - 1) % 3)
""",
    ),
    "a GPU tensor inside an object": (
        "device-mismatch",
        GPU
        + """
box = [x.cuda()]
dist.broadcast_object_list(box, 0)
x.cuda() - box[0]
""",
    ),
    "torch.load in a helper": (
        "load-without-map-location",
        GPU
        + """
def restore(path):
    return torch.load(path)
if rank == 0:
    torch.save(x.cuda(), "mean.pt")
dist.barrier()
x.cuda() - restore("mean.pt")
""",
    ),
    "a factory call without a device": (
        "made-on-cpu",
        GPU
        + """
def taper(signal):
    window = torch.hamming_window(2)
    return signal * window
taper(x.cuda())
""",
    ),
    "a tensor that is moved to the wrong GPU": (
        "device-mismatch",
        GPU
        + """
def offset():
    return x.to("cuda:0")
shift = offset()
x.cuda() + shift
""",
    ),
    "a tensor attribute": (
        "not-a-buffer",
        GPU
        + """
class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.scale = torch.ones(2)
    def forward(self, batch):
        return self.layer(batch) * self.scale
Scaled().cuda()(x.cuda())
""",
    ),
    "DDP with another rank's device_ids": (
        "input-on-wrong-device",
        GPU
        + """
first = [0]
model = DDP(net.cuda(), device_ids=first)
model(x.cuda())
""",
    ),
}
