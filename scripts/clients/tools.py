"""Gives the OpenAI Agents SDK and LangChain a task of two steps, and asks instructor for a typed object."""

import argparse
import json
import sys

import agents
import instructor
import langchain.agents
import langchain_openai
import openai
import pydantic

TASK = "Look up which locker Mara has. Then get that locker's code, and tell me the code."
# Left to itself, a small model makes both calls at once, and guesses the first one's result.
IN_PARALLEL, MAX_TOKENS = False, 100
LOCKER, CODE = "K-47", "90215"


class Person(pydantic.BaseModel):
    name: str
    age: int


def find_locker(person: str) -> str:
    """Returns the name of a person's locker."""
    return json.dumps({"locker": LOCKER if "mara" in person.lower() else None})


def get_code(locker: str) -> str:
    """Returns the code of a locker, given the name that find_locker returned."""
    return json.dumps({"code": CODE if locker == LOCKER else None})


def with_agents_sdk(url: str, model: str) -> str:
    agents.set_tracing_disabled(True)  # It would send the run to OpenAI.
    chat = agents.OpenAIChatCompletionsModel(model, openai.AsyncOpenAI(base_url=url, api_key="none"))
    tools = [agents.function_tool(each) for each in (find_locker, get_code)]
    agent = agents.Agent(
        name="caretaker",
        model=chat,
        tools=[*tools],
        model_settings=agents.ModelSettings(parallel_tool_calls=IN_PARALLEL, max_tokens=MAX_TOKENS),
    )
    return str(agents.Runner.run_sync(agent, TASK).final_output)


def with_langchain(url: str, model: str) -> str:
    chat = langchain_openai.ChatOpenAI(
        model=model,
        base_url=url,
        api_key=pydantic.SecretStr("none"),
        streaming=True,
        model_kwargs={"parallel_tool_calls": IN_PARALLEL},
        max_completion_tokens=MAX_TOKENS,
    )
    agent = langchain.agents.create_agent(chat, [find_locker, get_code])
    return str(agent.invoke({"messages": [{"role": "user", "content": TASK}]})["messages"][-1].content)


def with_instructor(url: str, model: str) -> Person:
    client = instructor.from_openai(openai.OpenAI(base_url=url, api_key="none"))
    return client.create(Person, [{"role": "user", "content": "Mara turned 34 today."}], model=model)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.clients.tools", description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    url = parser.parse_args().url
    model = openai.OpenAI(base_url=url, api_key="none").models.list().data[0].id
    # The code can be had only from the second tool, with the first one's result.
    answers = {"Agents SDK": with_agents_sdk(url, model), "LangChain": with_langchain(url, model)}
    person = with_instructor(url, model)
    for name, answer in (answers | {"instructor": person}).items():
        print(f"{name}: {answer!r}")
    sys.exit(not all(CODE in each for each in answers.values()) or (person.name, person.age) != ("Mara", 34))


if __name__ == "__main__":
    main()
