"""S3 as AWS's users have it: settings, credentials that change, outages, and versioning."""

import gc
import hashlib
import json
import logging
import os
import secrets
import subprocess
import sys
import threading
import time
import traceback
from datetime import UTC, datetime, timedelta
from functools import partial

import botocore.session
import pytest

import tiercel
from measured import MIB, advised_bytes, run_measured, train_arguments
from s3_gateway import DROP, Gateway, serving
from test_offload import CONFIG, OPTIONS, S3, Job, read_result
from tiercel import _engine
from tiercel.planning.text import describe
from tiercel.s3 import renewal
from tiercel.s3.credentials import Credentials
from tiercel.s3.session import find_endpoint

needs_minio = pytest.mark.skipif(
    os.environ.get("TIERCEL_TEST_S3_SERVER") != "minio",
    reason="no MinIO: run under scripts/with-s3-server",
)
ENDPOINT = os.environ.get("AWS_ENDPOINT_URL")
ROOT_KEYS = {
    name: os.environ.get(name.upper()) for name in ("aws_access_key_id", "aws_secret_access_key")
}
ROLE = "arn:aws:iam::123456789012:role/trainer"
ROLE_PROFILE = f"[default]\nrole_arn = {ROLE}\nsource_profile = root\n[profile root]\n" + "".join(
    f"{name} = {value}\n" for name, value in ROOT_KEYS.items()
)
EXPIRED = (400, "ExpiredToken")
# Each chunk is a request, and MinIO takes milliseconds for one.
SMALL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
BRIEF = {"steps": 2, "seq_len": 8, "batch_size": 2, "micro_batch": 2, "recompute": "none"}
# Past the probe of the path, and before the end of a run.
MID_RUN_READS = 20


def admin(service):
    session = botocore.session.Session()
    return session.create_client(service, "us-east-1", endpoint_url=ENDPOINT, **ROOT_KEYS)


@pytest.fixture(scope="module")
def s3():
    return admin("s3")


@pytest.fixture(scope="module")
def issue():
    """Gives temporary credentials that MinIO has issued."""
    sts = admin("sts")

    def issued(**policy):
        keys = sts.assume_role(RoleArn=ROLE, RoleSessionName="test", **policy)["Credentials"]
        return keys | {"Expiration": keys["Expiration"].isoformat()}

    return issued


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "config.json").write_text(json.dumps(CONFIG | SMALL))
    rows = ([(row * at) % 32 for at in range(BRIEF["seq_len"])] for row in range(1, 13))
    data = folder / "data.jsonl"
    data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    job = Job(folder, data, options=OPTIONS | BRIEF)
    job.result_in_memory = job.train(folder / "out")
    return job


@pytest.fixture(autouse=True)
def _own_settings(job, monkeypatch, tmp_path):
    """No credentials, and nothing of the user's."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", ENDPOINT or "http://127.0.0.1")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("BOTO_CONFIG", os.devnull)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TIERCEL_ARENA", "smallest")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def gateway(monkeypatch):
    gateway = Gateway(ENDPOINT)
    with serving(gateway.respond) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", url)
        yield gateway


@pytest.fixture
def path():
    return f"{S3}/{secrets.token_hex(4)}"


def write(name, text):
    with open(f"{name}.new", "w") as file:
        file.write(text)
    os.replace(f"{name}.new", name)


def profile_of(keys, name="default"):
    return (
        f"[{name}]\naws_access_key_id = {keys['AccessKeyId']}\n"
        f"aws_secret_access_key = {keys['SecretAccessKey']}\n"
        f"aws_session_token = {keys['SessionToken']}\n"
    )


def export(monkeypatch, keys, seconds_left=None):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])
    if seconds_left is not None:
        expiry = datetime.now(UTC) + timedelta(seconds=seconds_left)
        monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", expiry.isoformat())


def expire_in_mid_run(gateway, then=lambda: None):
    """The credentials that the run starts with are refused from then on."""
    replaced = []

    def fault(_method, key_id):
        if gateway.requests["GET"] < MID_RUN_READS or key_id != gateway.key_ids[0]:
            return None
        if not replaced:
            replaced.append(then())
        return EXPIRED

    gateway.fault = fault


def assert_nowhere(folder, text, *all_keys):
    files = [file.read_bytes() for file in folder.rglob("*") if file.is_file()]
    output = b"".join([text.encode(), *files])
    for keys in all_keys:
        for name in ("AccessKeyId", "SecretAccessKey", "SessionToken"):
            assert keys[name].encode() not in output


def keys_under(s3, path):
    bucket, prefix = path.removeprefix("s3://").split("/")
    return [
        one["Key"] for one in s3.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])
    ]


@pytest.mark.parametrize(
    ("config", "variables", "url", "region"),
    [
        ("region = eu-west-1", {}, "https://data.s3.eu-west-1.amazonaws.com", "eu-west-1"),
        (
            "region = eu-west-1\nuse_fips_endpoint = true\nuse_dualstack_endpoint = true",
            {"AWS_REGION": "us-west-2", "AWS_DEFAULT_REGION": "sa-east-1"},
            "https://data.s3-fips.dualstack.us-west-2.amazonaws.com",
            "us-west-2",
        ),
        (
            "endpoint_url = https://lab\ns3 =\n  addressing_style = virtual",
            {},
            "https://data.lab",
            "us-east-1",
        ),
        (
            "services = lab\n[services lab]\ns3 =\n  endpoint_url = http://lab:9000",
            {},
            "http://lab:9000/data",
            "us-east-1",
        ),
    ],
    ids=["region", "fips", "virtual", "services"],
)
def test_the_endpoint_follows_the_profile(monkeypatch, tmp_path, config, variables, url, region):
    """It is only worked out: nothing is sent."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    write("config", f"[profile work]\nca_bundle = ~/ca.pem\n{config}\n")
    for name, value in (variables | {"AWS_PROFILE": "work"}).items():
        monkeypatch.setenv(name, value)
    found = find_endpoint("data", "")
    assert (found.bucket_url.rstrip("/"), found.region) == (url, region)
    assert found.ca_bundle == str(tmp_path / "ca.pem")


@pytest.mark.parametrize(
    ("name", "text", "fragment"),
    [
        ("config", "", "no S3 credentials were found"),
        ("config", "[default]\ncredential_process = sh -c 'echo hunter2 >&2; exit 1'", "not shown"),
        ("config", "[default]\ncredential_process = echo hunter2", "not shown"),
        (
            "config",
            """[default]\ncredential_process = echo '{"Version": "hunter2"}'""",
            "not shown",
        ),
        ("config", f"[default]\nrole_arn = {ROLE}\nmfa_serial = 1\nsource_profile = a", "MFA"),
        ("credentials", "aws_secret_access_key = hunter2", "Unable to parse"),
        ("credentials", "[default]\naws_access_key_id = hunter2", "aws_secret_access_key"),
        (
            "config",
            "[default]\nsso_start_url = http://127.0.0.1/start\nsso_region = us-east-1\n"
            "sso_account_id = 1\nsso_role_name = trainer",
            "aws sso login",
        ),
    ],
    ids=["none", "failing", "no-json", "version", "mfa", "malformed", "partial", "signed-out"],
)
def test_a_mistake_is_named_and_shows_no_secret(caplog, name, text, fragment):
    caplog.set_level(logging.DEBUG)
    write(name, text)
    with pytest.raises(tiercel.UserError, match=fragment) as raised:
        Credentials()
    assert raised.value.__context__ is None
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + caplog.text


@needs_minio
@pytest.mark.parametrize("source", ["container", "sso", "web identity"])
def test_credentials_come_from_a_service(issue, monkeypatch, tmp_path, path, source):
    keys = issue()
    if source == "container":
        answer = json.dumps(keys | {"Token": keys["SessionToken"]})
        variable = "AWS_CONTAINER_CREDENTIALS_FULL_URI"
    elif source == "sso":
        fields = {name[0].lower() + name[1:]: value for name, value in keys.items()}
        answer = json.dumps({"roleCredentials": fields | {"expiration": 4_000_000_000_000}})
        variable = "AWS_ENDPOINT_URL_SSO"
        write(
            "config",
            "[default]\nsso_session = lab\nsso_account_id = 1\nsso_role_name = trainer\n"
            "[sso-session lab]\nsso_start_url = http://127.0.0.1/start\nsso_region = us-east-1",
        )
        # As `aws sso login` leaves it. botocore settles on its folder when it is imported.
        cache = "botocore.tokens.SSOTokenProvider._SSO_TOKEN_CACHE_DIR"
        monkeypatch.setattr(cache, str(tmp_path))
        token = {"accessToken": "t", "expiresAt": "2099-01-01T00:00:00Z"}
        write(hashlib.sha1(b"lab").hexdigest() + ".json", json.dumps(token))
    else:
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
        result = "AssumeRoleWithWebIdentityResult"
        answer = f"<Response><{result}><Credentials>{fields}</Credentials></{result}></Response>"
        variable = "AWS_ENDPOINT_URL_STS"
        write("token", "token")
        write("config", f"[default]\nrole_arn = {ROLE}\nweb_identity_token_file = token")
    asked = []
    with serving(lambda *_: asked.append(True) or (200, [], answer.encode())) as url:
        monkeypatch.setenv(variable, url)
        _engine.check_offload_path(path)
    assert asked


@needs_minio
def test_a_bucket_is_reached_by_its_host_name(issue, monkeypatch, path):
    export(monkeypatch, issue())
    monkeypatch.setenv("AWS_ENDPOINT_URL", ENDPOINT.replace("127.0.0.1", "localhost"))
    monkeypatch.setenv("no_proxy", "localhost")
    write("config", "[default]\ns3 =\n  addressing_style = virtual")
    _engine.check_offload_path(path)
    with pytest.raises(
        tiercel.UserError, match=r"at http://missing\.localhost:\d+: .*NoSuchBucket"
    ):
        _engine.check_offload_path("s3://missing")


@needs_minio
@pytest.mark.parametrize("source", ["role", "process", "file", "environment"])
def test_credentials_that_expire_are_replaced(
    job, issue, gateway, monkeypatch, tmp_path, capfd, path, source
):
    first, second = issue(), issue()
    if source == "role":
        write("config", ROLE_PROFILE)
        expire_in_mid_run(gateway)
    elif source == "process":
        write("config", "[default]\ncredential_process = cat issued")
        write("issued", json.dumps(first | {"Version": 1}))
        expire_in_mid_run(gateway, lambda: write("issued", json.dumps(second | {"Version": 1})))
    else:
        write("credentials", profile_of(first)) if source == "file" else export(monkeypatch, first)
        expire_in_mid_run(gateway, lambda: write("credentials", profile_of(second)))
    out = tmp_path / "out"
    options = {"offload": [path], "storage_timeout": 60, "trace": out / "trace.json"}
    assert job.train(out, save_every=1, **options) == job.result_in_memory
    assert len(gateway.key_ids) >= 2
    assert_nowhere(out, "".join(capfd.readouterr()), first, second)


@needs_minio
@pytest.mark.parametrize("source", ["process", "file"])
def test_credentials_are_renewed_on_time_until_the_store_closes(issue, monkeypatch, path, source):
    monkeypatch.setattr(renewal, "PERIOD_SECONDS", 0.02)
    renewed = []
    next_keys = renewal.Renewal._next_keys

    def watched(self, were_refused):
        renewed.append((next_keys(self, were_refused), were_refused))
        return renewed[-1][0]

    def provide(keys):
        if source == "file":
            return write("credentials", profile_of(keys))
        soon = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        write("config", "[default]\ncredential_process = cat issued")
        return write("issued", json.dumps(keys | {"Version": 1, "Expiration": soon}))

    monkeypatch.setattr(renewal.Renewal, "_next_keys", watched)
    provide(issue())
    before = set(threading.enumerate())
    optimizer = _engine.OffloadedAdamW(2**20, [path], 1)
    optimizer.open_store()
    (thread,) = set(threading.enumerate()) - before
    provide(second := issue())
    deadline = time.monotonic() + 60
    while not any(keys[0] == second["AccessKeyId"] for keys, _ in renewed):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    del optimizer  # With the GIL held, while the thread is at work.
    thread.join(60)
    assert not thread.is_alive()
    assert not any(were_refused for _, were_refused in renewed)


@needs_minio
def test_a_run_stops_with_a_checkpoint_before_exported_credentials_expire(
    job, issue, monkeypatch, tmp_path, capfd, path
):
    out = tmp_path / "out"
    export(monkeypatch, issue(), seconds_left=-1)
    with pytest.raises(tiercel.UserError, match="in the environment have expired"):
        job.train(out, offload=[path])

    # The engine is told of a time that is at hand, and botocore of one that is not.
    export(monkeypatch, issue(), seconds_left=3600)
    monkeypatch.setattr("tiercel.s3.expiry._exported_expiry", lambda: time.time() + 2)
    with pytest.raises(tiercel.Paused):
        job.train(out, offload=[path])
    assert "no profile or role can take over" in capfd.readouterr().err

    write("credentials", profile_of(issue()))
    assert job.train(out, offload=[path], resume=True) == job.result_in_memory
    assert "take over" not in capfd.readouterr().err


@needs_minio
@pytest.mark.parametrize(
    ("fault", "advice"), [(DROP, "Check the network"), ((503, "SlowDown"), "lower rate=")]
)
def test_a_run_pauses_until_the_store_is_back(
    job, issue, s3, gateway, monkeypatch, tmp_path, path, fault, advice
):
    export(monkeypatch, issue())
    gateway.fault = lambda *_: fault if gateway.requests["GET"] >= MID_RUN_READS else None
    command = job.command(tmp_path / "out", offload=[path], storage_timeout=60)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        message = next((line for line in process.stderr if "The run pauses" in line), "")
        gateway.fault = lambda *_: None
        rest = process.stderr.read()
    assert advice in message
    assert process.returncode == 0, rest
    assert "the run goes on" in rest
    assert read_result(tmp_path / "out") == job.result_in_memory
    assert not keys_under(s3, path)


@needs_minio
def test_a_store_that_stays_away_ends_the_run_and_what_is_left_is_named(
    job, issue, s3, gateway, monkeypatch, tmp_path, path
):
    export(monkeypatch, keys := issue())
    gateway.fault = lambda *_: DROP if gateway.requests["GET"] >= MID_RUN_READS else None
    finished = job.run(tmp_path / "out", offload=[path], storage_timeout=1)
    assert finished.returncode == 1
    assert "all of --storage-timeout" in finished.stderr
    assert "Free some space" not in finished.stderr
    scratch = os.path.dirname(keys_under(s3, path)[0])
    assert f"cannot remove the objects under {S3}/{scratch}/" in finished.stderr
    assert_nowhere(tmp_path, finished.stderr, keys)

    gateway.fault = lambda *_: None
    resumed = job.train(tmp_path / "out", offload=[path], resume=True)
    assert resumed == job.result_in_memory
    assert not keys_under(s3, path)


@needs_minio
@pytest.mark.parametrize("obstacle", ["s3:DeleteObjectVersion", "s3:ListBucket", "lock"])
def test_a_bucket_whose_versions_would_stay_is_refused(issue, s3, monkeypatch, obstacle):
    bucket = secrets.token_hex(8)
    s3.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=obstacle == "lock")
    statements = [{"Effect": "Allow", "Action": ["s3:*"], "Resource": ["arn:aws:s3:::*"]}]
    if obstacle == "lock":
        rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
        lock = {"ObjectLockEnabled": "Enabled", "Rule": rule}
        s3.put_object_lock_configuration(Bucket=bucket, ObjectLockConfiguration=lock)
    else:
        s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
        denied = [obstacle, "s3:ListBucketVersions"] if "List" in obstacle else [obstacle]
        statements.append(statements[0] | {"Effect": "Deny", "Action": denied})
    export(
        monkeypatch, issue(Policy=json.dumps({"Version": "2012-10-17", "Statement": statements}))
    )
    with pytest.raises(tiercel.UserError, match=r"without (versioning and )?Object Lock"):
        _engine.check_offload_path(f"s3://{bucket}")


@needs_minio
def test_the_plan_says_what_is_sent(job, issue, gateway, monkeypatch, tmp_path, capfd, path):
    export(monkeypatch, issue())
    job.train(tmp_path / "out", offload=[path])
    plan = json.loads((tmp_path / "out/plan.json").read_text())
    traffic = plan["paths"][0]["s3"]
    for text in (capfd.readouterr().err, describe(plan | {"runners_up": [], "advice": []})):
        assert f"in {round(traffic['write_requests']):,} requests sent" in text
        assert "providers charge" in text
    # The probe's transfers and the last save are not in the plan.
    assert gateway.requests["PUT"] == pytest.approx(traffic["write_requests"], rel=0.25)
    assert gateway.requests["GET"] == pytest.approx(traffic["read_requests"], rel=0.25)


@needs_minio
def test_each_rank_finds_and_renews_its_credentials(job, issue, gateway, tmp_path, path):
    write("credentials", profile_of(issue()))
    second = issue()
    expire_in_mid_run(gateway, lambda: write("credentials", profile_of(second)))
    finished = job.run(tmp_path / "out", offload=[path], ranks=2, micro_batch=1, storage_timeout=60)
    assert finished.returncode == 0, finished.stderr
    assert gateway.key_ids[1:] == [second["AccessKeyId"]]


@needs_minio
def test_evaluation_renews_its_credentials(job, issue, gateway, path):
    write("credentials", profile_of(issue()))
    second = issue()
    expire_in_mid_run(gateway, lambda: write("credentials", profile_of(second)))
    evaluate = partial(tiercel.eval, job.model / "out", job.data, seq_len=8, micro_batch=4)
    assert evaluate(offload=[path], storage_timeout=60).loss == evaluate().loss
    assert gateway.key_ids[1:] == [second["AccessKeyId"]]


@needs_minio
def test_the_optimizer_for_pytorch_renews_its_credentials_and_names_what_it_leaves(
    issue, gateway, path
):
    torch = pytest.importorskip("torch")
    from tiercel.torch import AdamW

    def trained(**options):
        weight = torch.linspace(-1, 1, 2**19, requires_grad=True)
        optimizer = AdamW([weight], **options)
        for _ in range(3):
            weight.grad = weight.detach().cos()
            optimizer.step()
        return weight, optimizer

    write("credentials", profile_of(issue()))
    second = issue()
    expire_in_mid_run(gateway, lambda: write("credentials", profile_of(second)))
    weight, optimizer = trained(memory="1MiB", offload=path)
    assert torch.equal(weight, trained(memory="64MiB")[0])
    assert gateway.key_ids[1:] == [second["AccessKeyId"]]

    gateway.fault = lambda *_: (404, "NoSuchBucket")
    with pytest.warns(RuntimeWarning, match=f"cannot remove the objects under {path}/tiercel-"):
        del optimizer
        gc.collect()


@needs_minio
def test_one_refusal_allows_for_botocore(job, monkeypatch, tmp_path, path):
    """Assuming a role loads the most of it."""
    monkeypatch.delenv("TIERCEL_ARENA")
    write("config", ROLE_PROFILE)
    options = job.options | {"out": tmp_path / "out", "offload": [path], "device": "cpu"}
    arguments = train_arguments(job.model, job.data, **options)
    # Enough for every stage before the engine's, and too little for botocore.
    refused = run_measured([*arguments, "--memory", budget := 60 * MIB])
    assert "too small for training" in refused.stderr
    assert refused.peak_bytes <= budget
    finished = run_measured([*arguments, "--memory", budget := advised_bytes(refused)])
    assert finished.returncode == 0, finished.stderr
    assert finished.peak_bytes <= budget


def test_a_run_without_s3_does_not_import_botocore(job, tmp_path):
    command = job.command(tmp_path / "out", steps=1)
    finished = subprocess.run(
        [sys.executable, "-X", "importtime", *command[1:]], capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    assert "tiercel.s3.expiry" in finished.stderr
    assert "botocore" not in finished.stderr
