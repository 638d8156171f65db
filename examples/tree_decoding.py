"""Verifies a tree of draft tokens in one call, over a paged latent cache (576/512, 20 heads on one).

The drafts are written after the prompt. Each sees the prompt and its own ancestors, which a mask says.
"""

import torch

import anyhead

Q_HEADS, LATENT_DIM, V_DIM, PAGE_SIZE = 20, 576, 512, 64
PARENTS = [None, 0, 0, 1, 1, 2, 3, 3]


def ancestry(parents):
    """Whether node j is node i or one of its ancestors."""
    related = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in enumerate(parents):
        if parent is not None:
            related[node] |= related[parent]
    return related


def make_cache(prompts, device):
    """One page table row for each prompt, with room for the drafts."""
    pages_each = (max(map(len, prompts)) + len(PARENTS)) // PAGE_SIZE + 1
    pages = torch.empty(
        len(prompts) * pages_each, PAGE_SIZE, 1, LATENT_DIM, dtype=torch.float16, device=device
    )
    cache = anyhead.Paged(
        pages, torch.randperm(len(pages), dtype=torch.int32, device=device).view(len(prompts), -1)
    )
    for sequence, prompt in enumerate(prompts):
        append(cache, sequence, 0, prompt)
    return cache


def append(cache, sequence, start, latents):
    position = start + torch.arange(len(latents), device=latents.device)
    anyhead.write_cache(
        cache, latents, cache.table[sequence, position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
    )


def verify(cache, lengths, q, drafts):
    """`q` is (batch, nodes, heads, 576) and `drafts` (batch, nodes, 1, 576)."""
    nodes = len(PARENTS)
    mask = torch.ones(len(lengths), 1, nodes, cache.shape[1], dtype=torch.bool, device=q.device)
    for sequence, length in enumerate(lengths):
        append(cache, sequence, length, drafts[sequence])
        mask[sequence, 0, :, length : length + nodes] = ancestry(PARENTS)
    kv_lens = torch.tensor(lengths, dtype=torch.int32, device=q.device) + nodes
    return anyhead.attention(q, cache, cache[..., :V_DIM], mask=mask, kv_lens=kv_lens)


def speculate(device):
    def normal(*shape):
        return torch.randn(*shape, LATENT_DIM, dtype=torch.float16, device=device)

    prompts = [normal(1000, 1), normal(61, 1)]
    q, drafts = normal(2, len(PARENTS), Q_HEADS), normal(2, len(PARENTS), 1)
    return prompts, q, drafts, verify(make_cache(prompts, device), list(map(len, prompts)), q, drafts)


if __name__ == "__main__":
    print("verified:", tuple(speculate("cuda" if torch.cuda.is_available() else "cpu")[-1].shape))
