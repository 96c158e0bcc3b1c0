"""The graders that verl has for the `data_source` of its own data scripts."""

from verl.utils.reward_score import default_compute_score

# In verl 0.9.1 these go to gsm8k, math_reward, math_dapo and search_r1_like_qa_em, which compare strings.
# Add a source only after reading its grader: prime_math, prime_code and geo3k can run a response as code.
_COMPARED_AS_TEXT = {
    "openai/gsm8k",
    "lighteval/MATH",
    "DigitalLearningGmbH/MATH-lighteval",
    "HuggingFaceH4/MATH-500",
    "math",
    "math_dapo",
    "math_dapo_reasoning",
    "searchR1_nq",
    "searchR1_triviaqa",
    "searchR1_popqa",
    "searchR1_hotpotqa",
    "searchR1_2wikimultihopqa",
    "searchR1_musique",
    "searchR1_bamboogle",
}
grade_as_verl = default_compute_score


def verl_grades_safely(data_source: str) -> bool:
    """Return whether verl has a grader for the source that is known never to run a response."""
    return data_source in _COMPARED_AS_TEXT or data_source.startswith("aime")
