import hashlib
import os

import pytest
import torch
from torch.hub import download_url_to_file

from mmvto_fast.evaluation import networks
from mmvto_fast.evaluation.weights import ALEXNET, INCEPTION, Published, find_weights


def test_the_addresses_are_the_libraries_own():
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3
    from torchvision.models import AlexNet_Weights

    assert (INCEPTION.url, ALEXNET.url) == (URL_INCEPTION_V3, AlexNet_Weights.DEFAULT.url)
    assert (INCEPTION.hash_prefix, ALEXNET.hash_prefix) == ("6726825d", "7be5be79")


def test_the_published_file_is_downloaded_once_and_known_by_its_hash(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "download_url_to_file", download_url_to_file)
    sha256 = hashlib.sha256(b"weights").hexdigest()
    original = tmp_path / f"net-{sha256[:8]}.pth"
    published = Published("Net", "--net-weights", original.as_uri())
    original.write_bytes(b"damaged")
    with pytest.raises(OSError, match=r"invalid hash.*--net-weights"):
        find_weights(published, None, allow_other=True)
    original.write_bytes(b"weights")
    found = find_weights(published, None, allow_other=False)
    original.unlink()
    assert found == find_weights(published, None, allow_other=False)
    assert found == (tmp_path / "torch/hub/checkpoints" / original.name, sha256, True)


def test_a_missing_or_other_file_is_an_error(tmp_path, alexnet_file):
    with pytest.raises(OSError, match=r"cannot download the Inception weights.*--inception-weights"):
        find_weights(INCEPTION, None, allow_other=True)
    with pytest.raises(ValueError, match=r"gone\.pth: no such file"):
        find_weights(ALEXNET, tmp_path / "gone.pth", allow_other=True)
    with pytest.raises(ValueError, match=r"is not alexnet-owt-7be5be79\.pth.*--custom-weights"):
        find_weights(ALEXNET, alexnet_file, allow_other=False)


def test_another_networks_weights_are_an_error(alexnet_file, inception_file):
    with pytest.raises(ValueError, match="does not hold Inception's weights: Missing key"):
        networks.inception(find_weights(INCEPTION, alexnet_file, allow_other=True), torch.device("cpu"))
    with pytest.raises(ValueError, match="does not hold AlexNet's weights: Missing key"):
        networks.lpips(find_weights(ALEXNET, inception_file, allow_other=True), ALEXNET, "alex")


def test_the_format_from_before_zip_files_reads_whole_or_not_at_all(tmp_path):
    path, grid = tmp_path / "weights.pth", torch.randn(4, 6)
    stored = torch.nn.BatchNorm2d(3).half().state_dict() | {"grid": grid, "view": grid[1:, ::2].T}
    torch.save(stored, path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(find_weights(INCEPTION, path, allow_other=True).read(), stored, rtol=0, atol=0)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match="is not a file of named tensors"):
        find_weights(INCEPTION, path, allow_other=True).read()


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("kind", ["pickle", "list", "nested", "page", "empty"])
@pytest.mark.parametrize("zipped", [True, False])
def test_only_named_tensors_are_read(tmp_path, kind, zipped):
    path, trace = tmp_path / "weights.pth", tmp_path / "trace"
    stored = {"pickle": {"fc.bias": MakesAFolder(trace)}, "list": [torch.ones(1)], "nested": {"state_dict": {}}}
    if kind in stored:
        torch.save(stored[kind], path, _use_new_zipfile_serialization=zipped)
    else:
        path.write_bytes(b"<html>" * (kind == "page"))
    with pytest.raises(ValueError, match=r"weights\.pth is not a file of named tensors"):
        networks.inception(find_weights(INCEPTION, path, allow_other=True), torch.device("cpu"))
    assert not trace.exists()
