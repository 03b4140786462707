"""An eval with Inspect's mock model. It never imports the provider: Inspect has to find it."""

import json
import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, python, text_editor

from tests.integrations.offline import forbid_network

MODEL = "mockllm/model"
LOOK = "bash", {"command": "ls; echo $GREETING; touch made"}
EDIT = "text_editor", {"command": "str_replace", "path": "/tmp/n", "old_str": "1", "new_str": "7"}
MULTIPLY = "python", {"code": "print(int(open('factor').read()) * int(open('/tmp/n').read()))"}
SCRIPTS = {"Edit first.": [LOOK, EDIT, MULTIPLY], "Only multiply.": [LOOK, MULTIPLY]}


def reply(messages, tools, tool_choice, config):
    answers = [message.text for message in messages if message.role == "tool"]
    if calls := SCRIPTS[messages[0].text][len(answers) :]:
        output = ModelOutput.for_tool_call(MODEL, *calls[0])
    else:
        output = ModelOutput.from_content(MODEL, answers[-1])
    output.usage = ModelUsage()  # or Inspect would download a tokenizer, to count
    return output


attempts = forbid_network(setattr)
task = Task(
    dataset=[
        Sample("Edit first.", target="42", files={"factor": "6"}, setup="echo 1 > /tmp/n"),
        Sample("Only multiply.", target="18", files={"factor": "9"}, setup="echo 2 > /tmp/n"),
    ],
    solver=[use_tools(bash(), python(), text_editor()), generate()],
    scorer=includes(),
    sandbox=("pyjail", sys.argv[1]),
)
(log,) = eval(task, model=get_model(MODEL, custom_outputs=reply), log_dir=sys.argv[2])
assert log.status == "success" and not attempts, (log.error, attempts)
said = [
    [str(turn.error or turn.text) for turn in sample.messages if turn.role == "tool"]
    for sample in log.samples
]
print(json.dumps({"accuracy": log.results.scores[0].metrics["accuracy"].value, "said": said}))
