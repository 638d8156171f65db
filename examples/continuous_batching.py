"""Continuous batching over a paged q8_0 cache, with each step in one CUDA graph.

Every tensor that the graph reads has a fixed size. A step fills in as much of each as it needs:
spare tokens have slot -1 and belong to no sequence, and spare sequences are empty.
"""

from itertools import accumulate

import torch

import anyhead

Q_HEADS, KV_HEADS, HEAD_DIM = 8, 2, 128
PAGES, PAGE_SIZE, PAGES_PER_SEQUENCE = 32, 16, 8
MAX_SEQUENCES, MAX_TOKENS = 4, 64


class Engine:
    def __init__(self, device):
        self.table = torch.full((MAX_SEQUENCES, PAGES_PER_SEQUENCE), -1, dtype=torch.int32, device=device)
        shape = (PAGES, PAGE_SIZE, KV_HEADS, HEAD_DIM)
        self.keys = anyhead.Paged(anyhead.Quantized.empty(shape, "q8_0", device=device), self.table)
        self.values = anyhead.Paged(anyhead.Quantized.empty(shape, "q8_0", device=device), self.table)
        self.qkv = torch.zeros(
            MAX_TOKENS, Q_HEADS + 2 * KV_HEADS, HEAD_DIM, dtype=torch.float16, device=device
        )
        self.slots = torch.full((MAX_TOKENS,), -1, dtype=torch.int32, device=device)
        self.q_starts = torch.zeros(MAX_SEQUENCES + 1, dtype=torch.int32, device=device)
        self.kv_lens = torch.zeros(MAX_SEQUENCES, dtype=torch.int32, device=device)
        self.free_pages = list(range(PAGES))
        self.pages, self.lengths = {}, {}  # by request

        self.graph = None
        self.attend()  # compiles the kernels
        if device == "cuda":
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.attend()

    def attend(self):
        q, k, v = self.qkv.split([Q_HEADS, KV_HEADS, KV_HEADS], 1)
        anyhead.write_cache((self.keys, self.values), (k, v), self.slots)
        self.out = anyhead.varlen_attention(
            q, self.keys, self.values, self.q_starts, kv_lens=self.kv_lens, causal=True
        )

    def step(self, new_tokens):
        """Takes each request's new (tokens, heads, dim) projections: a prompt, or one token."""
        slots = [self.next_slot(request) for request, qkv in new_tokens.items() for _ in qkv]
        counts = [len(qkv) for qkv in new_tokens.values()]
        self.qkv[: len(slots)] = torch.cat(list(new_tokens.values()))
        fill(self.slots, slots, -1)
        fill(self.q_starts, list(accumulate(counts, initial=0)), len(slots))
        fill(self.kv_lens, [self.lengths[request] for request in new_tokens], 0)
        for row, request in enumerate(new_tokens):
            fill(self.table[row], self.pages[request], -1)
        self.graph.replay() if self.graph else self.attend()
        return dict(zip(new_tokens, self.out[: len(slots)].clone().split(counts), strict=True))

    def next_slot(self, request):
        length = self.lengths.get(request, 0)
        if length % PAGE_SIZE == 0:
            self.pages.setdefault(request, []).append(self.free_pages.pop())
        self.lengths[request] = length + 1
        return self.pages[request][-1] * PAGE_SIZE + length % PAGE_SIZE

    def finish(self, request):
        self.free_pages += self.pages.pop(request)
        del self.lengths[request]


def fill(tensor, values, rest):
    tensor.copy_(torch.tensor(values + [rest] * (len(tensor) - len(values))))


def serve(device):
    """Requests come and go. Returns each one's projections and attention results, over all its tokens."""
    arrivals = {0: [("a", 30, 6), ("b", 7, 20)], 3: [("c", 45, 4)], 8: [("d", 16, 9), ("e", 1, 3)]}
    engine, to_generate, history = Engine(device), {}, {}
    for step in range(21):
        counts = dict.fromkeys(to_generate, 1)
        for request, prompt_length, reply_length in arrivals.get(step, []):
            counts[request], to_generate[request] = prompt_length, reply_length + 1
        new_tokens = {request: torch.randn_like(engine.qkv[:count]) for request, count in counts.items()}
        for request, out in engine.step(new_tokens).items():
            history.setdefault(request, []).append((new_tokens[request], out))
            to_generate[request] -= 1
            if not to_generate[request]:
                engine.finish(request)
                del to_generate[request]
    return {
        request: [torch.cat(parts) for parts in zip(*steps, strict=True)]
        for request, steps in history.items()
    }


if __name__ == "__main__":
    for name, (_, results) in serve("cuda" if torch.cuda.is_available() else "cpu").items():
        print(f"request {name}: {len(results)} tokens")
