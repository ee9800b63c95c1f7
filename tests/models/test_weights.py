import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

from sslkd import UserError, hardware, init_ensemble
from sslkd.models import MODELS
from sslkd.models.timm_weights import from_timm, infer_variable_shapes, load_pretrained, to_timm
from tests.small_models import SMALL

timm = pytest.importorskip("timm")
torch = pytest.importorskip("torch")


def random_timm(name, seed=0, **options):
    """A timm model in which no weight or statistic is left at 0 or 1."""
    torch.manual_seed(seed)
    model = timm.create_model(name, **options).eval()
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((-0.2, 0.2) if key.endswith(("bias", "mean")) else (0.5, 1)))
    return model


def state_of(model):
    return {key: tensor.numpy().copy() for key, tensor in model.state_dict().items()}


def images_and_tensor(size):
    images = np.random.default_rng(0).normal(size=(4, size, size, 3)).astype(np.float32)
    return images, torch.from_numpy(images).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("name", "size", "backend"),
    [
        ("resnet18", 64, "cpu"),
        ("resnet18", 45, "reference"),
        ("resnet34", 45, "cpu"),
        ("resnet50", 64, "reference"),
        ("resnet50", 45, "cpu"),
        ("densenet121", 45, "reference"),
        ("convnext_tiny", 64, "reference"),
        ("convnext_tiny", 45, "cpu"),
        ("vit_small_patch14_dinov2", 56, "reference"),
        ("vit_small_patch14_dinov2", 45, "cpu"),
        ("resnet50", 45, "gpu"),
        ("convnext_tiny", 45, "gpu"),
        ("vit_small_patch14_dinov2", 45, "gpu"),
    ],
)
def test_logits_equal_timms(name, size, backend):
    # This ViT keeps position embeddings for 518 px, which both sides must resample.
    options = {"dynamic_img_size": True} if name.startswith("vit") else {}
    timm_model, model_under_test = (
        random_timm(name, num_classes=5, **options),
        MODELS[name](5, backend=backend),
    )
    images, tensor = images_and_tensor(size)
    tensor = tensor[..., : size // 14 * 14, : size // 14 * 14] if options else tensor
    variables = from_timm(state_of(timm_model), infer_variable_shapes(model_under_test, size))
    expected = timm_model(tensor).detach().numpy()
    logits, _ = hardware.jit(model_under_test.apply, ops_backend=backend)(variables, images)
    assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("model", SMALL.values(), ids=SMALL)
def test_timm_builds_each_family_from_our_arguments_and_weights(model):
    described = model.get_timm_config(32)
    timm_model = random_timm(described["architecture"], num_classes=3, **described["model_args"])
    state, (images, tensor) = state_of(timm_model), images_and_tensor(32)
    variables = from_timm(state, infer_variable_shapes(model, 32))
    jax.tree.map(assert_array_equal, to_timm(variables), state)
    logits, _ = hardware.jit(model.apply)(variables, images)
    assert_allclose(logits, timm_model(tensor).detach(), rtol=1e-4, atol=1e-4)


def test_training_mode_gives_timms_logits_and_running_statistics():
    timm_model, model_under_test = (
        random_timm("resnet18", num_classes=5).train(),
        MODELS["resnet18"](5, backend="cpu"),
    )
    images, tensor = images_and_tensor(48)
    shapes = infer_variable_shapes(model_under_test, 48)
    apply = hardware.jit(lambda v: model_under_test.apply(v, images, True, mutable="batch_stats"))
    (logits, _), updated = apply(from_timm(state_of(timm_model), shapes))
    assert_allclose(logits, timm_model(tensor).detach(), atol=1e-3)
    expected = from_timm(state_of(timm_model), shapes)["batch_stats"]
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-4), updated["batch_stats"], expected)


def test_members_take_the_given_weights_in_turn_and_new_heads(tmp_path):
    states = [state_of(random_timm("resnet18", seed)) for seed in (0, 1)]
    for number, state in enumerate(states):
        safetensors.numpy.save_file(state, tmp_path / f"{number}.safetensors")
    model, names = MODELS["resnet18"](3), f"{tmp_path}/0.safetensors, {tmp_path}/1.safetensors"
    given = load_pretrained(names, model, 32).variables
    init = jax.jit(lambda given: init_ensemble(model, jax.random.key(0), 3, 32, given))
    params = init(given)["params"]
    assert_array_equal(params["bn1"]["scale"], [states[k]["bn1.weight"] for k in (0, 1, 0)])
    assert len(np.unique(params["fc"]["kernel"][:, 0, 0])) == 3
    with pytest.raises(UserError, match=r"does not fit model\.name.*layer1\.2"):
        load_pretrained(names, MODELS["resnet34"](3), 32)


def test_a_pickle_is_not_opened(tmp_path):
    torch.save({"weight": torch.zeros(2)}, tmp_path / "weights.pth")
    with pytest.raises(UserError, match="as safetensors"):
        load_pretrained(str(tmp_path / "weights.pth"), MODELS["resnet6"](3), 8)
