"""From a run's settings to its model and its kernels. The layers below take only the values that they use."""

import torch

from kgtrain.config.schema import Config
from kgtrain.devices.choosing import CPU, accelerator
from kgtrain.devices.processor import bf16_pays
from kgtrain.kernels import Kernels, select_kernels
from kgtrain.kernels.types import Comparator
from kgtrain.models import Model, model_class
from kgtrain.models.encoders import ENCODERS


def build_model(config: Config) -> Model:
    train, encoder = config.train, config.encoder
    model = model_class(config.model.name)(config.model, train.matrix_lr_share, train.optimizer == "adagrad")
    if kind := ENCODERS.get(encoder.name):
        model.encoder = kind(encoder, config.model, model.relation_width, encoder.lr / train.lr, train.kernels)
    return model


def fp32_kernels(config: Config, device: torch.device) -> Kernels:
    return select_kernels(device, reference=config.train.kernels == "reference")


def training_kernels(config: Config, model: Model, device: torch.device) -> Kernels:
    bf16 = config.train.precision == "bf16"
    # Dot products keep their accuracy in bf16. An L2 distance does not: it is a small difference of large products.
    if config.train.precision == "auto" and model.comparator is Comparator.DOT:
        bf16 = bf16_pays() if device == CPU else accelerator().card(device.index).has_bf16
    return select_kernels(device, reference=config.train.kernels == "reference", bf16=bf16)
