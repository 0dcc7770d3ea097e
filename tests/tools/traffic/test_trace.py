import json

import pytest

from spectre_ray.tools import ToolError
from spectre_ray.tools.traffic import trace
from spectre_ray.tools.traffic.schedule import Arrival
from spectre_ray.tools.traffic.trace import load_trace

EXPECTED = [Arrival(0, "", 4808, 10), Arrival(61.5, "", 110, 27)]
HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
SECONDS = "time_s,ContextTokens,GeneratedTokens\n"


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "trace").write_bytes(text.encode(encoding))
        return load_trace(tmp_path / "trace")

    return load


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2023-11-16 18:17:03.0000000", "2023-11-16 18:18:04.5000000"),
        ("2023-11-16T18:17:03Z", "2023-11-16T19:18:04.5+01:00"),
        ("2023-11-16 18:17:03 UTC", "2023-11-16 18:18:04.5 UTC"),
        ("2023/11/16 18:17:03", "2023/11/16 18:18:04.5"),
        ("11/16/2023 11:59:03 PM", "11/17/2023 12:00:04.5 AM"),
        ("30.11.23 23:59:03", "01.12.23 00:00:04,5"),
        ("01/02/2024 10:00:00", "01/02/2024 10:01:01.5"),
        ("16 Nov 2023 18:17:03", "Nov 16, 2023 18:18:04.5"),
        ("12/02/2024 23:59:03", "13/02/2024 00:00:04.5"),
        ("2024/02/01 11:59:03 PM", "2024/02/02 12:00:04.5 AM"),
        ("16/Nov/2023:18:17:03 +0100", "16/Nov/2023:17:18:04.5 +0000"),
        ("20231116T181703", "20231116T181804.5"),
        ("18:17:03", "18:18:04.5"),
        ("23:59:03", "24:00:04.5"),
        ("18:17:03+01:00", "17:18:04.5+00:00"),
        ("Feb 29 23:59:03", "Mar 1 00:00:04.5"),
        ("1700158623", "1700158684.5"),
        ("1700158623000", "1700158684500"),
        ("1700158623000000", "1700158684500000"),
    ],
)
def test_times_are_read_in_any_usual_spelling(load, first, second):
    assert load(f'{HEADER}"{first}",4808,10\n"{second}",110,27\n') == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "Time_s;Input tokens;Output tokens\r\n0;4.808;10\r\n61,5;110;27\r\n",
        "arrival_ms\tprompt_len\toutput_len\n0\t4 808\t10.0\n61500\t110\t27.0\n",
        "t_s | ISL | OSL\n---|---|---\n0 | 4,808 | 10\n61.5 | 110 | 27",
        "  seconds   input_length  output_length\n   0   4808  10\n61.5    110  27\n",
        f"\ufeffRequests, by time\n,,\n\n{SECONDS}\n0,4808,10,\n,,\n{SECONDS}61.5,110,27\n\n",
        "Id,Date,Time,isl,osl\n#1,2024-01-31,23:59:03,4808,10\n#2,2024-02-01,0:00:04.5,110,27",
        "Date,Time,isl,osl\n1/2/24,6:17:03 PM,4808,10\n1/2/24,6:18:04.5 PM,110,27\nTotal,,4918,37",
        '"Time (s)" "Input tokens" "Output tokens"\n0 4808 10\n61.5 110 27',
        "t_s;isl;osl;Team, as billed\n0;4808;10;a, b\n61,5;110;27;c",
        "t_s,isl,osl,team|project,a;b\n0,4808,10,a|b,c\n61.5,110,27,c|d,e",
        "t_s,\tisl,\tosl\n0,\t4808,\t10\n61.5,\t110,\t27",
        "t_s isl osl tags,labels\n0 4808 10 a,b\n61.5 110 27 c",
        't_s,isl,osl,"a;b",It\'s\n0,4808,10\n61.5,110,27',
        f"```csv\n{SECONDS}0,4808,10\n61.5,110,27\nTotal,4918,37\n```\n",
        '// a\n{"tS": 0, "isl": 4808, "osl": 10}\n# later\n{"tS": 61.5, "isl": 110, "osl": 27}',
        f"sep=,\n# {SECONDS}61.5,110,27\n# a comment\n0,4808,10\n",
        'id,completion_tokens,note,Time (s),prompt_tokens\n1,10,"a\nb",0,4808\n2,27,,61.5,110\n',
        '{"timestamp_s": 0, "input_length": 4808, "output_length": 10, "model": null}\n\n'
        '{"output_length": "27", "input_length": 110, "timestamp_s": 61.5}',
        json.dumps(
            [
                {"created": 1700000005, "usage": {"prompt_tokens": 4808, "completion_tokens": 10}},
                {"created": 1700000066.5, "usage": {"prompt_tokens": 110, "completion_tokens": 27}},
            ],
            indent=1,
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_layouts_give_the_same_requests(load, text, encoding):
    assert load(text, encoding) == EXPECTED


@pytest.mark.parametrize(
    ("others", "at_s"),
    [
        ({"hash_ids": [1]}, 0.25),
        ({"hash_ids": [1], "chat_id": 1, "parent_chat_id": -1}, 250),
    ],
    ids=["Mooncake", "Bailian"],
)
def test_a_public_trace_is_read_in_its_own_unit(load, others, at_s):
    rows = [{"timestamp": at, "input_length": 900, "output_length": 40} | others for at in (0, 250)]
    assert load("\n".join(map(json.dumps, rows))) == [
        Arrival(0, "", 900, 40),
        Arrival(at_s, "", 900, 40),
    ]


def test_mooncakes_milliseconds_are_not_converted_twice(tmp_path):
    (path := tmp_path / "t").write_text("timestamp,input_length,output_length,hash_ids\n0,1,1,[1]")
    with pytest.raises(ToolError, match="in milliseconds already"):
        load_trace(path, time_scale=0.001)


def test_three_decimals_between_commas_are_no_thousands(load):
    assert load(SECONDS + "1.000,4808,10\n62.500,110,27") == EXPECTED


def test_burstgpt_is_read_in_seconds(load):
    header = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    assert load(header + "5,a,1,2,3,API log\n45,a,1,2,3,API log")[1].at_s == 40


@pytest.mark.parametrize("name", ["timestamp", "timestamps", "TIMES", "ts", "offset", "epoch"])
@pytest.mark.parametrize("times", [(0, 250), (0.5, 61.5), (2e11, 3e11), (0, 1.7e9)])
def test_a_number_with_no_unit_is_refused(load, name, times):
    with pytest.raises(ToolError, match=r"line 3: .* has no unit; name its column time_s"):
        load(f"{name},input_length,output_length\n{times[0]},1,1\n{times[1]},1,1")


def test_a_model_column_is_kept(load):
    text = "Timestamp,Model,Request tokens,Response tokens,Total tokens\n5,big,1,2,3\n"
    assert load(text) == [Arrival(0, "big", 1, 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "01/02/2024 10:00,1,1\n02/02/2024 10:00,1,1", "line 3: .* two ways"),
        (HEADER + '0,1,1\n"1,234",1,1', "line 3: the time '1,234' can be read two ways"),
        ("t_ms;isl;osl\n250;1;1\n61.500;1;1", "line 3: the time '61.500' can be read two ways"),
        (HEADER + "0,4.000,1", "line 2: the prompt length '4.000' can be read two ways"),
        (HEADER + "45246.761,1,1\n45246.762,1,1", "line 3: .* has no unit"),
        (HEADER + "1700158623,1,1\n1700158624000,1,1", "line 3: .* another unit"),
        (HEADER + "2024-01-02 10:00Z,1,1\n2024-01-02 10:00,1,1", "line 3: .* time zone"),
        (HEADER + "2024-01-02 10:00 XYZ,1,1", "line 2: the time is '2024-01-02 10:00 XYZ'"),
        (HEADER + "2024-01-02 10:00,1,1\n10:00:01,1,1", "line 3: .* a date in every row"),
        (HEADER + "13/02/2024 10:00,1,1\n02/14/2024 10:00,1,1", "line 3: the time is '02/14"),
        (HEADER + "23:59:59,1,1\n00:00:01,1,1", "line 3: .* midnight"),
        (HEADER + "17:03.9,1,1", "line 2: .* hours, minutes and seconds"),
        (HEADER + "2024-01-02,1,1", "line 2: the time is '2024-01-02'"),
        (HEADER + "16 Nov 2023,1,1", "line 2: the time is '16 Nov 2023'"),
        (HEADER + '"Nov 16, 2023",1,1', "line 2: the time is 'Nov 16, 2023'"),
        (HEADER + "0,1,1\nnan,1,1", "line 3: the time is 'nan'"),
        (SECONDS + "0,1,1\n\n1,-5,1", "line 4: the prompt length is '-5'"),
        (HEADER + "0,1,1.5", "line 2: the answer length is '1.5'"),
        (HEADER + "0,1", "line 2: the answer length is missing"),
        (HEADER + "0,4,808,10", "line 2: 4 fields under 3 names"),
        ("t_s,isl,osl,model\n0,1,1,a\n1,1,1,", "line 3: the model is missing"),
        ("Title\ntime,timestamp,isl,osl\n0,0,1,1", "line 2: 'time' and 'timestamp' could both"),
        ("time\n0", "line 1: nothing is named as the prompt length"),
        ("time,isl,tokens\n0,1,1", "line 1: nothing is named as the answer length"),
        ('{"t": 0, "isl": 1, "osl": 1}\n{"t_ms": 5, "isl": 1, "osl": 1}', "line 2: .* unit"),
        ('{"t": 0, "isl": 1, "osl": 1}\n{"t": 1, "isl"', "line 2: not valid JSON"),
        ('t,isl,osl,note\n0,1,1,"open\n1,1,1,', "line 2: .* check its quotes"),
        (HEADER + "0,1,1\n#DIV/0!,1,1", "line 3: the time is '#DIV/0!'"),
        ('# Monday\n{"t": 0, "isl": null, "osl": 1}', "line 2: the prompt length is missing"),
        ("0,1,1", "no header"),
        (HEADER, "no request"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named_with_its_line(load, text, message):
    with pytest.raises(ToolError, match=message):
        load(text)


def test_a_trace_has_a_limit_of_rows(load, monkeypatch):
    monkeypatch.setattr(trace, "MAX_ROWS", 2)
    with pytest.raises(ToolError, match="limit of 2 requests"):
        load(HEADER + "0,1,1\n" * 3)
