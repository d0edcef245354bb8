import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cosine_similarity, normalize

from training.config import create_model_config
from training.head import Head

REGION_COUNT = 9
DESCRIPTOR_WIDTH = 16


def generate_descriptors(*shape):
    return normalize(torch.randn(*shape, REGION_COUNT, DESCRIPTOR_WIDTH, dtype=torch.float64) + 0.3, dim=-1)


def create_head(backbone="conv4", **overrides):
    head = Head(create_model_config(backbone, **overrides), DESCRIPTOR_WIDTH).double()
    head.background.normal_(std=0.1)
    return head


def compute_mean(tensors):
    return torch.stack(list(tensors)).mean(0)


def compute_mean_cosine(descriptor, others):
    return compute_mean(cosine_similarity(descriptor, other, dim=0) for other in others)


def select_reference_descriptors(pool, negative_pools, background, top_k_ratio):
    intra_class = []
    inter_class = []
    for index, descriptor in enumerate(pool):
        intra_class.append(compute_mean_cosine(descriptor, [*pool[:index], *pool[index + 1 :]]))
        if negative_pools:
            inter_class.append(compute_mean(compute_mean_cosine(descriptor, other) for other in negative_pools))
        else:
            inter_class.append(descriptor @ background)
    cds = torch.sigmoid(torch.stack(intra_class).softmax(0) / torch.stack(inter_class).softmax(0))
    return pool[cds.argsort(descending=True)[: max(1, int(top_k_ratio * len(pool)))]]


def compute_reference_logits(head, pools, query, top_k_ratio):
    """Evaluate the equations of docs/research/method.md for `query`, one descriptor at a time."""
    selections = []
    for pool in pools:
        negative_pools = [other for other in pools if other is not pool]
        selections.append(select_reference_descriptors(pool, negative_pools, head.background, top_k_ratio))

    gate = head.gate
    support_mean = compute_mean(selected.mean(0) for selected in selections)
    first_layer = torch.cat([gate.from_query.weight, gate.from_support.weight], 1)
    similarity_sum = 0
    weight_sum = 0
    for descriptor in query:
        similarity = torch.stack([compute_mean_cosine(descriptor, selected) for selected in selections])
        discrimination = (gate.log_temperature.exp() * similarity).softmax(0).max()
        threshold = gate.to_threshold(first_layer @ torch.cat([descriptor, support_mean]) + gate.from_query.bias)
        weight = torch.sigmoid(gate.SHARPNESS * (discrimination - threshold))
        similarity_sum = similarity_sum + weight * similarity
        weight_sum = weight_sum + weight
    return head.log_scale.exp() * similarity_sum / weight_sum


@pytest.mark.slow
@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    shots=st.lists(st.integers(1, 3), min_size=1, max_size=4),
    top_k_ratio=st.sampled_from([0.02, 0.25, 0.5, 1.0]),
    backbone=st.sampled_from(["conv4", "resnet12"]),
    seed=st.integers(0, 1000),
)
def test_head_matches_reference_equations(shots, top_k_ratio, backbone, seed):
    torch.manual_seed(seed)
    head = create_head(backbone, keep=top_k_ratio)
    support = [generate_descriptors(shot) for shot in shots]
    queries = generate_descriptors(1)
    pools = [rows.flatten(0, 1) if backbone == "conv4" else normalize(rows.mean(0), dim=-1) for rows in support]
    expected = compute_reference_logits(head, pools, queries[0], top_k_ratio)
    torch.testing.assert_close(head(support, queries).logits[0], expected)


@pytest.mark.parametrize("backbone", ["conv4", "resnet12", "dinov2"])
def test_batched_episodes_match_single_episodes(backbone):
    torch.manual_seed(0)
    head = create_head(backbone)
    support = generate_descriptors(2, 4, 3)
    queries = generate_descriptors(2, 5)
    expected = torch.stack([head(list(support[index]), queries[index]).logits for index in range(len(support))])
    torch.testing.assert_close(head(support, queries).logits, expected)


@pytest.mark.parametrize("backbone", ["conv4", "resnet12", "dinov2"])
@pytest.mark.parametrize("class_count", [1, 2])
def test_small_gallery_has_finite_logits(backbone, class_count):
    torch.manual_seed(0)
    head = create_head(backbone)
    assert head(generate_descriptors(class_count, 1), generate_descriptors(3)).logits.isfinite().all()
