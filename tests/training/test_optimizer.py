import pytest
import torch
from torch import nn

from zenith.parallel.engine import Weights
from zenith.spec.recipe import StepSettings
from zenith.training.optimizer import Optimizer

SHAPES = {
    "model.embed_tokens.weight": (20, 8),
    "model.layers.0.mlp.up_proj.weight": (12, 8),
    "model.norm.weight": (8,),
    "lm_head.weight": (20, 8),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-6), (torch.float32, 2e-3)])
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(dtype, tolerance):
    torch.manual_seed(0)
    ours = {name: nn.Parameter(torch.randn(shape)) for name, shape in SHAPES.items()}
    embedding, hidden, norm, head = theirs = [nn.Parameter(x.detach().clone()) for x in ours.values()]
    settings = StepSettings(optimizer="muon", weight_decay=0.1, beta1=0.8, beta2=0.9)
    optimizer = Optimizer(Weights.whole(ours), settings, dtype)
    references = (
        torch.optim.Muon([hidden], 0.02, weight_decay=0.1, momentum=0.8, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([embedding, head], 0.02, (0.8, 0.9), weight_decay=0.1),
        torch.optim.AdamW([norm], 0.02, (0.8, 0.9), weight_decay=0),
    )
    for _ in range(3):
        for one, other in zip(ours.values(), theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        optimizer.step(0.02)
        for reference in references:
            reference.step()
    torch.testing.assert_close(list(ours.values()), theirs, atol=tolerance, rtol=0)
    assert torch.equal(ours["model.layers.0.mlp.up_proj.weight"], hidden) == (dtype == torch.bfloat16)


def test_eq_heads_have_a_least_rate_and_zayas_router_a_greatest():
    rates = {
        "model.layers.0.mlp.gate.weight": 2e-4,
        "model.layers.0.mlp.gate.router_mlp.fc1.weight": 5e-5,
        "eq_adapter.heads": 1e-3,
    }
    weights = {name: torch.nn.Parameter(torch.zeros(2, 2)) for name in rates}
    optimizer = Optimizer(Weights.whole(weights), StepSettings(learning_rate=2e-4), torch.float32)
    for weight in weights.values():
        weight.grad = torch.ones(2, 2)
    optimizer.step(1e-4)  # half of the peak; Adam's first step is the rate itself
    assert {name: -2 * weight[0, 0].item() for name, weight in weights.items()} == pytest.approx(rates)
