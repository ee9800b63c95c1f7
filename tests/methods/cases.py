"""One member of a method on a small batch, and the catalogue's notation in NumPy."""

import jax
import numpy as np
from scipy.special import log_softmax, softmax, xlogy

import sslkd
from sslkd.data.tasks import SingleLabelTask
from sslkd.methods import METHODS
from sslkd.methods.batch import Batch, StreamBatch
from sslkd.methods.pool import Pool
from sslkd.training.state import MemberSpec
from tests.small_models import Smooth

B, SIDE = 6, 4
LABELS = np.array([0, 1, 2, 0, 0, 1])
Y, CLASS_WEIGHTS = np.eye(3)[LABELS], np.array([0.5, 1.0, 2.0])
POOL = Pool.from_labels(np.r_[LABELS, [-1] * 18], 3)
TASK = SingleLabelTask(tuple("abc"))


class Case:
    """At step 25 of 100. `arrays` and `views` may be changed before `run`."""

    def __init__(self, name, *, model=None, pool=POOL, task=TASK, stage=0, step=25, **fields):
        self.method, rng = METHODS[name](**fields), np.random.default_rng(0)
        self.member = MemberSpec(model or Smooth(3), self.method, sslkd.Views(size=SIDE), task)
        pool = self.method.init_pool(pool)
        state = jax.jit(lambda: self.member.init(jax.random.key(0), 1, pool, B))()
        self.arrays = jax.tree.map(
            lambda x: np.array(x[0]), (*state.get_variables_by_network(), state.memory)
        )
        self.params, self.states, self.memory = self.arrays
        pool_indices = {"labeled": np.arange(B), "reversed": np.arange(B)[::-1]}
        pool_indices["unlabeled"] = B + np.arange(B * getattr(self.method, "unlabeled_ratio", 1))
        pool_indices["all"] = np.r_[pool_indices["labeled"], pool_indices["unlabeled"]]
        self.rows = {
            name: StreamBatch(pool.targets[at], at, {key: x[at] for key, x in pool.columns.items()})
            for name, at in pool_indices.items()
        }
        self.views = [
            rng.normal(size=(len(pool_indices[view.stream]), SIDE, SIDE, 3)).astype(np.float32)
            for view in self.method.views
        ]
        self.weights = np.resize(CLASS_WEIGHTS, task.outcome_names.shape)
        self.stage, self.step = stage, step

    def open(self, params=None):
        """The member and its batch."""
        arrays = jax.tree.map(jax.numpy.asarray, (params or self.params, self.states, self.memory))
        views, key = tuple(map(jax.numpy.asarray, self.views)), jax.random.key(1)
        batch = Batch(views, self.rows, self.weights, self.stage, self.step, 100, key)
        return self.member.bind(*arrays, key, {}), batch

    def run(self, of="loss"):
        """Takes the loss, keeps the memory that it leaves, and returns the gradients of `of`."""

        def loss(params):
            net, batch = self.open(params)
            out = self.method.loss(net, batch)
            return getattr(out, of), (out, net.memory)

        results = jax.jit(jax.grad(loss, has_aux=True))(self.params)
        grads, (self.out, self.left) = jax.device_get(results)
        self.loss = float(self.out.loss)
        return grads

    def disturb(self, tree):
        """Changes the arrays of `tree` in place."""
        rng = np.random.default_rng(1)
        for leaf in jax.tree.leaves(tree):
            leaf += 0.05 * rng.normal(size=leaf.shape)

    def f(self, x, params="main"):
        params = self.params[params] if isinstance(params, str) else params
        return np.tanh(dense(x.reshape(len(x), -1), params["body"]))

    def z(self, x, params="main"):
        params = self.params[params] if isinstance(params, str) else params
        return dense(self.f(x, params), params["head"])

    def p(self, x, params="main"):
        return softmax(self.z(x, params), -1)

    def ls(self, x, params="main"):
        return (CLASS_WEIGHTS[LABELS] * ce(Y, self.z(x[:B], params))).mean()

    def teacher(self):
        """The weights after this step's average, whose decay in 100 steps is 1 - 20/100."""
        return mix(0.8, self.memory["teacher"]["params"], self.params["main"])

    def head(self, features, params):
        params = self.params[params] if isinstance(params, str) else params
        return dense(np.maximum(dense(features, params["hidden"]), 0), params["output"])


def dense(x, layer):
    return x.astype(float) @ layer["kernel"] + layer["bias"]


def mix(share, a, b):
    return jax.tree.map(lambda x, y: share * x + (1 - share) * y, a, b)


def ce(q, z):
    return -(q * log_softmax(z, -1)).sum(-1)


def h(p):
    return -xlogy(p, p).sum(-1)


def kl(q, z):
    return ce(q, z) - h(q)


def mse(p, q):
    return ((p - q) ** 2).mean()


def ramp(end, t=0.25):
    return np.exp(-5 * (1 - min(t / end, 1)) ** 2)


def norm1(v):
    return v / v.sum(-1, keepdims=True)


def l2_normalize(v):
    return v / np.linalg.norm(v, axis=-1, keepdims=True)


def onehot(p):
    return np.eye(p.shape[-1])[p.argmax(-1)]


def relation(f, g):
    return np.linalg.norm(l2_normalize(f @ f.T) - l2_normalize(g @ g.T)) ** 2 / len(f)


def slope(function, x):
    """The gradient by central differences."""
    steps = 1e-5 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([function(x + d) - function(x - d) for d in steps], x.shape) / 2e-5


def tree_slope(function, tree):
    """The same with respect to a tree, as one vector, and the function that rebuilds a tree."""
    leaves, structure = jax.tree.flatten(tree)
    cuts = np.cumsum([x.size for x in leaves])[:-1]

    def build(v):
        parts = zip(np.split(v, cuts), leaves, strict=True)
        return structure.unflatten([part.reshape(x.shape) for part, x in parts])

    flat = np.concatenate([x.ravel() for x in leaves]).astype(float)
    return slope(lambda v: function(build(v)), flat), lambda change: build(flat + change)


def size(tree):
    return sum(np.abs(x).sum() for x in jax.tree.leaves(tree))


def wave(shape):
    """What the fixture `fix_draws` gives in place of normal noise."""
    return np.cos(np.arange(np.prod(shape), dtype=np.float32) ** 2).reshape(shape)
